// Draws boxes, masks, keypoints and captions over the picture.

import { CAPTION_FONT, layOutCaptions } from "./captions.js";
import { colourOf, textColourOn } from "./colours.js";
import { byId, element, percent } from "./dom.js";
import { normalised } from "./geometry.js";
import { maskPath } from "./masks.js";
import { currentView } from "./viewport.js";

let detections = [];
let image = null; // the size that they refer to
let highlighted = null;

export function showOverlay(newDetections, newImage) {
  [detections, image] = [newDetections, newImage];
  const bestLast = [...detections].reverse(); // so that the best is on top
  byId("boxes").replaceChildren(...bestLast.map(boxOf));
  byId("shapes").replaceChildren(...bestLast.flatMap(shapesOf));
  if (image) byId("shapes").setAttribute("viewBox", `0 0 ${image.width} ${image.height}`);
  highlight(null);
}

/** Dims all but one object, or nothing if it is null. */
export function highlight(detection) {
  highlighted = detection;
  byId("shade").hidden = !detection;
  if (detection) {
    const [x1, y1, x2, y2] = normalised(detection.box, image).map(percent);
    const whole = "0 0, 100% 0, 100% 100%, 0 100%, 0 0";
    const hole = `${x1} ${y1}, ${x2} ${y1}, ${x2} ${y2}, ${x1} ${y2}, ${x1} ${y1}`;
    byId("shade").style.clipPath = `polygon(evenodd, ${whole}, ${hole})`;
  }
  showCaptions();
}

/** Lays the captions out for what is in view. A highlighted object's is the only one. */
export function showCaptions() {
  const unhidden = byId("show-captions").checked ? detections : [];
  const wanted = highlighted ? [highlighted] : unhidden;
  const { captions, leftOut } = layOutCaptions(wanted, image, currentView());
  byId("captions").replaceChildren(...captions.map(captionOf));
  byId("left-out").textContent = leftOut ? `Zoom in for ${leftOut} more` : "";
}

function boxOf(detection) {
  const [x1, y1, x2, y2] = normalised(detection.box, image);
  const box = element("div", "box");
  box.style.inset = [y1, 1 - x2, 1 - y2, x1].map(percent).join(" ");
  box.style.color = colourOf(detection);
  return box;
}

/** An object's mask and keypoints, if it has them, as SVG paths. */
function shapesOf(detection) {
  const { mask, keypoints } = detection;
  const path = (className, data) => {
    const shape = document.createElementNS(byId("shapes").namespaceURI, "path");
    shape.classList.add(className);
    shape.setAttribute("d", data);
    shape.style.color = colourOf(detection);
    return shape;
  };
  return [
    mask && path("mask", maskPath(mask)),
    keypoints && path("keypoints", keypoints.map(([x, y]) => `M${x} ${y}h0`).join("")),
  ].filter(Boolean);
}

function captionOf({ detection, text, box: [x1, y1, x2, y2] }) {
  const caption = element("span", "caption", text);
  const background = colourOf(detection);
  Object.assign(caption.style, {
    left: `${x1}px`,
    top: `${y1}px`,
    width: `${x2 - x1}px`,
    font: CAPTION_FONT,
    lineHeight: `${y2 - y1}px`,
    background,
    color: textColourOn(background),
  });
  return caption;
}
