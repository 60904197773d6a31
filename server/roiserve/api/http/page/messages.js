// Tells the user what is under way, and what went wrong.

import { byId } from "./dom.js";

let clock;

/** Says what the call is doing, and counts its seconds. An empty text means that it has ended. */
export function showProgress(text) {
  clearInterval(clock);
  const started = performance.now();
  const tick = () => {
    byId("elapsed").textContent = `${Math.round((performance.now() - started) / 1000)} s`;
  };
  if (text) clock = setInterval(tick, 1000);
  byId("elapsed").textContent = "";
  byId("activity").textContent = text;
  byId("progress").hidden = !text;
  byId("stage").classList.toggle("busy", Boolean(text));
}

/** Says why there is no result. An empty text clears that. */
export function showProblem(text, { canRetry = false, isError = true } = {}) {
  byId("problem-text").textContent = text;
  byId("problem").hidden = !text;
  byId("problem").classList.toggle("error", isError);
  byId("retry").hidden = !canRetry;
}

/** Says something that did not stop the call. An empty text clears that. */
export function showNote(text) {
  byId("note").textContent = text;
  byId("note").hidden = !text;
}
