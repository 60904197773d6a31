// The controls that make a call's settings: the model, the tiles and the minimum score.

import { byId } from "./dom.js";

let models = [];

export const chosenModel = () => models[byId("model").selectedIndex];
export const chosenTile = () => (byId("tile").value ? Number(byId("tile").value) : undefined);

/** Offers these models. The chosen one stays if it is among them, or else the default is taken. */
export function showModels(served) {
  const name = chosenModel()?.name;
  const chosen = served.find((one) => one.name === name) ?? served.find((one) => one.is_default);
  models = served;
  const options = models.map((one) => new Option(one.name, one.name, false, one === chosen));
  byId("model").replaceChildren(...options);
}

/** The slider's score, which it also shows. It goes no lower than the model does. */
export function readMinScore() {
  const slider = byId("min-score");
  slider.min = Math.ceil(100 * (chosenModel()?.min_score ?? 0) - 1e-4) / 100;
  byId("shown-score").textContent = slider.valueAsNumber.toFixed(2);
  return slider.valueAsNumber;
}
