// Saves a result, as JSON or drawn on its picture. Both hold only the detections that are given.

import { CAPTION_FONT, CAPTION_PADDING, layOutCaptions } from "./captions.js";
import { colourOf, textColourOn } from "./colours.js";
import { element } from "./dom.js";
import { normalised } from "./geometry.js";
import { maskPath } from "./masks.js";

const NOMINAL_SIDE = 1200; // on a larger picture, the lines and the text grow with it
const [LINE_WIDTH, KEYPOINT_RADIUS, MASK_OPACITY] = [2, 3.5, 0.45];
const KEEP_URL_MS = 60_000; // some browsers read it only after they have asked the user

/** Saves what `roiserve detect --json` would print. */
export function saveJson(picture, result) {
  const entry = { file: picture.file.name, page: picture.page, ...result };
  const text = `${JSON.stringify([entry], null, 2)}\n`;
  save(new Blob([text], { type: "application/json" }), picture, "json");
}

/** Saves the whole picture, however it is zoomed. */
export async function saveDrawing(picture, result, withCaptions) {
  const canvas = Object.assign(element("canvas"), picture.size);
  const pen = canvas.getContext("2d");
  pen.drawImage(picture.image, 0, 0);

  const scale = Math.max(1, canvas.width / NOMINAL_SIDE, canvas.height / NOMINAL_SIDE);
  const [width, height] = [canvas.width / scale, canvas.height / scale];
  pen.scale(scale, scale);
  const bestLast = [...result.detections].reverse();
  for (const detection of bestLast) drawMask(pen, detection, result, { width, height });
  for (const detection of bestLast) drawOutline(pen, detection, result, { width, height });
  if (withCaptions) {
    const view = { width, height, visible: [0, 0, width, height] };
    const { captions } = layOutCaptions(result.detections, result, view);
    for (const caption of captions) drawCaption(pen, caption);
  }
  save(await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.95)), picture, "jpg");
}

function drawMask(pen, detection, image, { width, height }) {
  if (!detection.mask) return;
  pen.save();
  pen.scale(width / image.width, height / image.height);
  Object.assign(pen, { fillStyle: colourOf(detection), globalAlpha: MASK_OPACITY });
  pen.fill(new Path2D(maskPath(detection.mask)));
  pen.restore();
}

/** Draws an object's box and keypoints. */
function drawOutline(pen, detection, image, { width, height }) {
  const [x1, y1, x2, y2] = normalised(detection.box, image);
  const colour = colourOf(detection);
  Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: LINE_WIDTH });
  pen.strokeRect(x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height);
  Object.assign(pen, { strokeStyle: "black", lineWidth: 1 });
  for (const [x, y] of detection.keypoints ?? []) {
    pen.beginPath();
    pen.arc((x * width) / image.width, (y * height) / image.height, KEYPOINT_RADIUS, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}

function drawCaption(pen, { detection, text, box: [x1, y1, x2, y2] }) {
  const colour = colourOf(detection);
  pen.fillStyle = colour;
  pen.fillRect(x1, y1, x2 - x1, y2 - y1);
  Object.assign(pen, { font: CAPTION_FONT, textBaseline: "middle", fillStyle: textColourOn(colour) });
  pen.fillText(text, x1 + CAPTION_PADDING, (y1 + y2) / 2, x2 - x1 - 2 * CAPTION_PADDING);
}

function save(blob, { file, page }, extension) {
  const stem = file.name.replace(/(?<=.)\.[^.]*$/, "");
  const pageSuffix = page ? `-page-${String(page).padStart(3, "0")}` : "";
  const href = URL.createObjectURL(blob);
  const download = `${stem}${pageSuffix}-detections.${extension}`;
  Object.assign(element("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_URL_MS);
}
