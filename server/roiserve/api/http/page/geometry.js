// Arithmetic on boxes, which are [x1, y1, x2, y2] as in the server's replies.

export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
export const area = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
export const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
export const contains = ([x1, y1, x2, y2], [x, y]) => x1 <= x && x <= x2 && y1 <= y && y <= y2;

/** A box in pixels of an image, as shares of that image's width and height. */
export function normalised([x1, y1, x2, y2], { width, height }) {
  return [x1 / width, y1 / height, x2 / width, y2 / height];
}
