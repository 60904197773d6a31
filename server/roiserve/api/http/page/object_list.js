// The list of objects. It is one stop for the Tab key, and the arrow keys move within it.

import { colourOf } from "./colours.js";
import { barRow, byId, updateChildren } from "./dom.js";
import { clamp } from "./geometry.js";

const list = byId("objects");
let detections = [];
let chosenIndex = -1;

/** Lists the detections. `hint` says why there are none, and `count` heads the list. */
export function showObjects(newDetections, { count, hint }) {
  updateChildren(list, detections, newDetections, rowOf);
  detections = newDetections;
  list.hidden = !detections.length;
  byId("count").textContent = count;
  byId("no-objects").textContent = hint;
  byId("no-objects").hidden = !list.hidden;
}

/** Marks a detection's row, or none, and scrolls only the list to it. */
export function markRow(detection) {
  list.children[chosenIndex]?.setAttribute("aria-selected", false);
  chosenIndex = detections.indexOf(detection);
  const row = list.children[chosenIndex];
  list.setAttribute("aria-activedescendant", row?.id ?? "");
  if (!row) return;
  row.setAttribute("aria-selected", true);
  const lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = clamp(list.scrollTop, lowest, row.offsetTop);
}

/** Each listener gets a detection, or null once there is none. */
export function listenToObjectList({ onChoose, onPoint }) {
  const detectionAt = ({ target }) => detections[target.closest("li")?.dataset.index] ?? null;
  list.onclick = (event) => {
    const detection = detectionAt(event);
    onChoose(detection === detections[chosenIndex] ? null : detection);
  };
  list.onpointerover = (event) => {
    if (event.pointerType === "mouse") onPoint(detectionAt(event));
  };
  list.onpointerleave = () => onPoint(null);
  list.onkeydown = (event) => {
    const last = detections.length - 1;
    const moves = { ArrowDown: chosenIndex + 1, ArrowUp: chosenIndex - 1, Home: 0, End: last };
    if (!(event.key in moves)) return;
    event.preventDefault();
    onChoose(detections[clamp(moves[event.key], 0, last)]);
  };
}

function rowOf(detection, index) {
  const row = barRow(detection.label, detection.score, detection.score.toFixed(2));
  row.id = `object-${index}`;
  row.title = `${detection.label}: ${detection.box.map(Math.round).join(", ")}`;
  row.dataset.index = index;
  row.setAttribute("role", "option");
  row.style.setProperty("--colour", colourOf(detection));
  return row;
}
