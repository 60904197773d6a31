// Zooms the picture. Its frame grows inside a scrolling viewport, so the browser does the panning.

import { byId, setAvailable } from "./dom.js";
import { clamp } from "./geometry.js";

const MAX_SCREEN_PIXELS_PER_PIXEL = 8;
const MIN_MAX_ZOOM = 4; // for an image that is tiny
const SHARE_FOR_AN_OBJECT = 0.4;

const [viewport, frame] = [byId("viewport"), byId("frame")];
let zoom = 1; // at 1, the whole picture fits
let imageWidth = 1;
let middle = [0.5, 0.5]; // the point of the picture that stays in the centre through a resize

viewport.addEventListener("scroll", () => (middle = pointInPicture(centre())));
new ResizeObserver(() => isZoomed() && setZoom(zoom, middle, centre())).observe(viewport);

export const isZoomed = () => zoom > 1;

/** Gives the frame the shape of an image, whose pixels also set the limit of the zoom. */
export function setImageSize({ width, height }) {
  imageWidth = width;
  viewport.style.setProperty("--aspect", width / height);
  zoomBy(1);
}

/** The picture's size on the screen, and the box of it that is `visible`. */
export function currentView() {
  const { x, y, width, height } = frame.getBoundingClientRect();
  const { left, top, right, bottom } = viewport.getBoundingClientRect();
  const visible = [
    Math.max(0, left - x),
    Math.max(0, top - y),
    Math.min(width, right - x),
    Math.min(height, bottom - y),
  ];
  return { width, height, visible };
}

/** Calls `listener` whenever another part of the picture may be in view. */
export function onViewChange(listener) {
  const observer = new ResizeObserver(listener);
  observer.observe(viewport);
  observer.observe(frame);
  viewport.addEventListener("scroll", listener);
}

/** A point of the window, as shares of the picture's width and height. */
export function pointInPicture([x, y]) {
  const { left, top, width, height } = frame.getBoundingClientRect();
  return [(x - left) / width, (y - top) / height];
}

/** Zooms by a factor. What is under the window's point `fixed` stays there. */
export function zoomBy(factor, fixed = centre()) {
  setZoom(zoom * factor, pointInPicture(fixed), fixed);
}

export const zoomToFit = () => zoomBy(0);

/** Centres a normalised box, and makes it large enough to see with its surroundings. */
export function zoomToBox([x1, y1, x2, y2]) {
  const { width, height } = currentView();
  const share = Math.max(
    ((x2 - x1) * width) / viewport.clientWidth,
    ((y2 - y1) * height) / viewport.clientHeight,
  );
  setZoom((zoom * SHARE_FOR_AN_OBJECT) / share, [(x1 + x2) / 2, (y1 + y2) / 2], centre());
  viewport.scrollIntoView({ block: "nearest" });
}

function centre() {
  const { x, y, width, height } = viewport.getBoundingClientRect();
  return [x + width / 2, y + height / 2];
}

/** Sets the zoom, and scrolls a point of the picture to a point of the window. */
function setZoom(wanted, [shareX, shareY], [x, y]) {
  const fittedWidth = Math.max(1, currentView().width / zoom);
  const maxZoom = Math.max(MIN_MAX_ZOOM, (MAX_SCREEN_PIXELS_PER_PIXEL * imageWidth) / fittedWidth);
  zoom = clamp(wanted, 1, maxZoom);
  viewport.style.setProperty("--zoom", zoom);
  const { left, top, width, height } = frame.getBoundingClientRect();
  viewport.scrollBy(left + shareX * width - x, top + shareY * height - y);

  viewport.classList.toggle("zoomed", isZoomed());
  byId("zoom").textContent = `${zoom.toFixed(zoom < 10 ? 1 : 0)}×`;
  setAvailable(byId("zoom-in"), zoom < 0.999 * maxZoom);
  setAvailable(byId("zoom-out"), isZoomed());
  setAvailable(byId("fit"), isZoomed());
}
