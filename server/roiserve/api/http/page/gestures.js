// Turns the buttons, the keys, the mouse and a pinch into zooming and panning.

import { byId } from "./dom.js";
import { clamp } from "./geometry.js";
import { pointInPicture, zoomBy, zoomToFit } from "./viewport.js";

const STEP = 1.5;
const FACTOR_BY_KEY = { "+": STEP, "=": STEP, "-": 1 / STEP };
const MAX_CLICK_TRAVEL = 4;

const viewport = byId("viewport");
const pointOf = ({ clientX, clientY }) => [clientX, clientY];

/** `onPick` gets the point of the picture that was clicked, or null to let go of an object. */
export function listenForGestures(onPick) {
  const reset = () => {
    zoomToFit();
    onPick(null);
  };
  byId("zoom-in").onclick = () => zoomBy(STEP);
  byId("zoom-out").onclick = () => zoomBy(1 / STEP);
  byId("fit").onclick = reset;
  viewport.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (ctrlKey || metaKey) return; // the browser's own zoom
    if (key in FACTOR_BY_KEY) zoomBy(FACTOR_BY_KEY[key]);
    if (key === "0") reset();
  };
  document.onkeydown = ({ key }) => {
    if (key === "Escape") reset();
  };
  viewport.ondblclick = (event) => zoomBy(STEP ** 2, pointOf(event));
  viewport.addEventListener("wheel", zoomByWheel, { passive: false });
  listenForPinches();
  listenForDrags((event) => onPick(pointInPicture(pointOf(event))));
}

/** A plain wheel still scrolls. A pinch on a trackpad arrives as a wheel with Ctrl. */
function zoomByWheel(event) {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoomBy(clamp(Math.exp(-event.deltaY / 100), 1 / STEP, STEP), pointOf(event));
}

function listenForPinches() {
  let lastSpread = 0;
  const follow = (event) => {
    if (event.touches.length !== 2) return;
    if (event.cancelable) event.preventDefault();
    const [[x1, y1], [x2, y2]] = [...event.touches].map(pointOf);
    const spread = Math.max(1, Math.hypot(x2 - x1, y2 - y1));
    if (event.type === "touchmove") zoomBy(spread / lastSpread, [(x1 + x2) / 2, (y1 + y2) / 2]);
    lastSpread = spread;
  };
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    viewport.addEventListener(type, follow, { passive: false });
  }
}

/** Pans with the mouse, as a finger already does. A press that does not move is a click. */
function listenForDrags(onClick) {
  let start = null;
  let hasMoved = false;
  viewport.onpointerdown = (event) => {
    hasMoved = false;
    if (event.pointerType !== "mouse" || event.button !== 0) return;
    start = { x: event.x, y: event.y, left: viewport.scrollLeft, top: viewport.scrollTop };
    viewport.setPointerCapture(event.pointerId);
  };
  viewport.onpointermove = ({ x, y }) => {
    if (!start) return;
    hasMoved ||= Math.hypot(x - start.x, y - start.y) > MAX_CLICK_TRAVEL;
    viewport.scrollTo(start.left + start.x - x, start.top + start.y - y);
  };
  viewport.onlostpointercapture = () => (start = null);
  viewport.onclick = (event) => {
    if (!hasMoved) onClick(event);
  };
}
