// Lays captions out so that each is whole, touches its box, and covers no other.

import { clamp, normalised, overlap } from "./geometry.js";

export const CAPTION_FONT = "600 12px system-ui, sans-serif";
export const CAPTION_PADDING = 3;
const HEIGHT = 16;
const MAX_CAPTIONS = 500; // more could not be read, and would slow panning
const MAX_LINES_DOWN = 6;

const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: CAPTION_FONT });
const widthOf = (text) => Math.ceil(ruler.measureText(text).width) + 2 * CAPTION_PADDING;

/**
 * Places the captions of the detections that are in view, best first.
 *
 * `image` is the size that the detections refer to. It is drawn at `view.width` by `view.height`,
 * and the box `view.visible` is what can be seen of that. Gives `captions`, each with its
 * `detection`, `text` and `box`, and the number that were `leftOut` for want of room.
 */
export function layOutCaptions(detections, image, { width, height, visible }) {
  const inView = detections
    .map((detection) => {
      const [x1, y1, x2, y2] = normalised(detection.box, image);
      return { detection, anchor: [x1 * width, y1 * height, x2 * width, y2 * height] };
    })
    .filter(({ anchor }) => overlap(anchor, visible));

  // In a crowd, it is better to name every object than to give some of their scores.
  const first = inView.slice(0, MAX_CAPTIONS);
  let captions = place(first, visible, ({ label, score }) => `${label} ${score.toFixed(2)}`);
  if (captions.length < first.length) {
    const shorter = place(first, visible, ({ label }) => label);
    if (shorter.length > captions.length) captions = shorter;
  }
  return { captions, leftOut: inView.length - captions.length };
}

function place(objects, visible, textOf) {
  const captions = [];
  for (const { detection, anchor } of objects) {
    const text = textOf(detection);
    const isFree = (box) => !captions.some((other) => overlap(box, other.box));
    const box = candidates(anchor, widthOf(text), visible).find(isFree);
    if (box) captions.push({ detection, text, box });
  }
  return captions;
}

/** Where a caption may go, best first: above its box, then down its inside, then below it. */
function candidates([x1, y1, x2, y2], textWidth, [left, top, right, bottom]) {
  const width = Math.min(textWidth, right - left);
  const tops = [y1 - HEIGHT];
  for (let y = Math.max(y1, top); y < y2 && tops.length <= MAX_LINES_DOWN; y += HEIGHT + 1) {
    tops.push(y);
  }
  return [...tops, y2].flatMap((wantedY) =>
    [x1, x2 - width].map((wantedX) => {
      const [x, y] = [clamp(wantedX, left, right - width), clamp(wantedY, top, bottom - HEIGHT)];
      return [x, y, x + width, y + HEIGHT];
    }),
  );
}
