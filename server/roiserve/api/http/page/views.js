// Draws the page's parts. Labels and names are always set as text, and never as markup.

import { maskPath } from "./masks.js";

export const byId = (id) => document.getElementById(id);

const SERVER_STAGES = ["decode", "queue", "infer", "reply"]; // any other is a part of infer
// The colours of `roiserve detect --draw`. A class's number picks one.
const PALETTE = [
  "#ff3b30", "#00b8ff", "#ffd60a", "#b04dff", "#00c853", "#ff8a00", "#2b50ff", "#ff7ad9",
  "#00796b", "#b6ff3d", "#8d4a1f", "#a8ffe8", "#d1006f", "#ffd2b0", "#00e5d4", "#7a7a00",
  "#c9b8ff", "#7f0000", "#1a237e", "#9e9e9e",
];
const MAX_CAPTIONS = 500;

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const percent = (share) => `${100 * share}%`;
const milliseconds = (value) => `${value.toFixed(value < 100 ? 1 : 0)} ms`;

/** A list's row: a name, a bar that is `share` full, and a value. */
function row(name, share, value) {
  const bar = element("div", "bar");
  bar.style.setProperty("--share", percent(share));
  const item = element("li");
  item.append(element("span", "", name), bar, element("span", "", value));
  return item;
}

export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

/** Shows the picture that a call was about, with its timings. `null` clears them. */
export function showCall(call) {
  URL.revokeObjectURL(byId("picture").src);
  byId("figure").hidden = !call;
  byId("invitation").hidden = byId("no-timings").hidden = Boolean(call);
  byId("total").textContent = call ? milliseconds(call.roundTrip) : "";
  byId("timings").replaceChildren(...(call ? timingRows(call) : []));
  if (call) {
    const { width, height } = call.result;
    byId("picture").src = URL.createObjectURL(call.preview);
    byId("frame").style.setProperty("--aspect", width / height);
    byId("shapes").setAttribute("viewBox", `0 0 ${width} ${height}`);
    byId("caption").textContent = `${call.fileName}, ${width} × ${height}`;
  }
}

function timingRows({ stages, roundTrip }) {
  const timed = (name, time) => row(name, time / roundTrip, milliseconds(time));
  const parts = [...stages].filter(([name]) => !SERVER_STAGES.includes(name));
  const rows = [];
  let inServer = 0;
  for (const name of SERVER_STAGES.filter((name) => stages.has(name))) {
    inServer += stages.get(name);
    rows.push(timed(name, stages.get(name)));
    if (name === "infer") {
      rows.push(...parts.map((part) => Object.assign(timed(...part), { className: "part" })));
    }
  }
  return [...rows, timed("network", Math.max(0, roundTrip - inServer))];
}

/** Draws and lists the objects that reach `minScore`. */
export function showObjects(call, minScore) {
  const detections = call?.result.detections.filter(({ score }) => score >= minScore) ?? [];
  const boxes = [];
  const shapes = [];
  const rows = [];
  for (const detection of detections) {
    const colour = PALETTE.at(call.labels.indexOf(detection.label) % PALETTE.length);
    const box = boxOf(detection, call.result);
    const item = row(detection.label, detection.score, detection.score.toFixed(2));
    const shape = shapeOf(detection);
    for (const part of [box, shape, item]) part.style.setProperty("--colour", colour);
    box.style.color = isLight(colour) ? "black" : "white";
    const point = (isPointedAt) => {
      for (const part of [box, shape]) part.classList.toggle("pointed-at", isPointedAt);
    };
    item.tabIndex = 0;
    item.title = detection.box.map(Math.round).join(", ");
    item.onmouseenter = item.onfocus = () => point(true);
    item.onmouseleave = item.onblur = () => point(false);
    boxes.unshift(box); // so that the best is on top
    shapes.unshift(shape);
    rows.push(item);
  }
  byId("boxes").replaceChildren(...boxes);
  separateCaptions(boxes.reverse());
  byId("shapes").replaceChildren(...shapes);
  byId("objects").replaceChildren(...rows);
  byId("count").textContent = call ? detections.length : "";
  byId("no-objects").hidden = detections.length > 0;
  byId("no-objects").textContent = call
    ? "Nothing reaches this score."
    : "What the model finds is listed here.";
}

function isLight(colour) {
  const [red, green, blue] = colour.match(/\w\w/g).map((pair) => parseInt(pair, 16));
  return 0.299 * red + 0.587 * green + 0.114 * blue > 128;
}

const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

/** Moves each caption down its box until it covers no better one. With no room, it is hidden. */
function separateCaptions(boxes) {
  // All are measured before any moves, so that the page is laid out once.
  const rooms = boxes.map((box) => box.offsetHeight);
  const starts = boxes.map((box) => box.firstChild.getBoundingClientRect());
  const taken = [];
  for (const [index, box] of boxes.entries()) {
    const { left, right, top, height } = starts[index];
    const placeAt = (drop) => ({ left, right, top: top + drop, bottom: top + drop + height });
    const hasRoom = (drop) => index < MAX_CAPTIONS && drop <= rooms[index];
    let drop = 0;
    while (hasRoom(drop) && taken.some((other) => overlap(placeAt(drop), other))) drop += height + 1;
    if (hasRoom(drop)) {
      taken.push(placeAt(drop));
      box.firstChild.style.marginTop = `${drop}px`;
    } else {
      box.classList.add("crowded");
    }
  }
}

function boxOf({ label, score, box: [x1, y1, x2, y2] }, { width, height }) {
  const box = element("div", "box");
  box.style.left = percent(x1 / width);
  box.style.top = percent(y1 / height);
  box.style.width = percent((x2 - x1) / width);
  box.style.height = percent((y2 - y1) / height);
  box.append(element("span", "", `${label} ${score.toFixed(2)}`));
  return box;
}

/** An object's mask and keypoints, as a group of SVG paths. It is empty if there are none. */
function shapeOf({ mask, keypoints }) {
  const svg = (tag) => document.createElementNS(byId("shapes").namespaceURI, tag);
  const group = svg("g");
  const addPath = (className, data) => {
    const path = group.appendChild(svg("path"));
    path.classList.add(className);
    path.setAttribute("d", data);
  };
  if (mask) addPath("mask", maskPath(mask));
  if (keypoints) addPath("keypoints", keypoints.map(([x, y]) => `M${x} ${y}h0`).join(""));
  return group;
}

/** Writes the call as code. A token is read from the environment, so it is never shown. */
export function showSnippets({ settings, fileName, needsToken }) {
  const url = new URL("v1/detect", location.href);
  const query = new URLSearchParams(settings);
  const inShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const inPython = JSON.stringify;
  const params = Object.entries(settings).map((pair) => pair.map((x) => inPython(x)).join(": "));
  const ifToken = (line) => (needsToken ? [line] : []);

  byId("curl").textContent = [
    `curl --data-binary ${inShell(`@${fileName}`)}`,
    ...ifToken(`--header "Authorization: Bearer $ROISERVE_TOKEN"`),
    inShell(`${url}?${query}`),
  ].join(" \\\n  ");

  byId("python").textContent = [
    ...ifToken("import os"),
    "import requests",
    "",
    ...ifToken(`token = os.environ["ROISERVE_TOKEN"]`),
    "response = requests.post(",
    `    ${inPython(url)},`,
    `    params={${params.join(", ")}},`,
    ...ifToken(`    headers={"Authorization": f"Bearer {token}"},`),
    `    data=open(${inPython(fileName)}, "rb"),`,
    ")",
    "print(response.json())",
  ].join("\n");
}
