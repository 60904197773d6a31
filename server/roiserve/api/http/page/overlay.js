// Draws boxes, masks, keypoints and captions over the picture.

import { CAPTION_FONT, layOutCaptions } from "./captions.js";
import { colourOf, textColourOn } from "./colours.js";
import { byId, element, percent, updateChildren } from "./dom.js";
import { normalised } from "./geometry.js";
import { maskPath } from "./masks.js";
import { currentView } from "./viewport.js";

let detections = [];
let image = null; // the size that they refer to
let highlighted = null;

const hasShapes = ({ mask, keypoints }) => mask || keypoints;

/** Draws the detections, best first, with one of them or none highlighted. */
export function showOverlay(after, newImage, newHighlighted) {
  const before = detections;
  [detections, image] = [after, newImage];
  const bestOnTop = { isReversed: true };
  updateChildren(byId("boxes"), before, after, boxOf, bestOnTop);
  const shaped = [before, after].map((all) => all.filter(hasShapes));
  updateChildren(byId("shapes"), ...shaped, shapesOf, bestOnTop);
  if (image) byId("shapes").setAttribute("viewBox", `0 0 ${image.width} ${image.height}`);
  highlight(newHighlighted);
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

/** An object's mask and keypoints, as a group of SVG paths. */
function shapesOf(detection) {
  const { mask, keypoints } = detection;
  const svg = (tag) => document.createElementNS(byId("shapes").namespaceURI, tag);
  const group = svg("g");
  group.style.color = colourOf(detection);
  const addPath = (className, data) => {
    const path = group.appendChild(svg("path"));
    path.classList.add(className);
    path.setAttribute("d", data);
  };
  if (mask) addPath("mask", maskPath(mask));
  if (keypoints) addPath("keypoints", keypoints.map(([x, y]) => `M${x} ${y}h0`).join(""));
  return group;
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
