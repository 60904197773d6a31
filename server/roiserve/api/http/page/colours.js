// Each class's colour, which is the same as in `roiserve detect --draw`.

const PALETTE = [
  "#ff3b30", "#00b8ff", "#ffd60a", "#b04dff", "#00c853", "#ff8a00", "#2b50ff", "#ff7ad9",
  "#00796b", "#b6ff3d", "#8d4a1f", "#a8ffe8", "#d1006f", "#ffd2b0", "#00e5d4", "#7a7a00",
  "#c9b8ff", "#7f0000", "#1a237e", "#9e9e9e",
];

export const colourOf = (detection) => PALETTE[detection.class_id % PALETTE.length];

/** Black or white, whichever is easier to read on this colour. */
export function textColourOn(colour) {
  const [red, green, blue] = colour.match(/\w\w/g).map((pair) => parseInt(pair, 16));
  return 0.299 * red + 0.587 * green + 0.114 * blue > 128 ? "black" : "white";
}
