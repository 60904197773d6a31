// Shows where a call's time went.

import { barRow, byId } from "./dom.js";

const SERVER_STAGES = ["decode", "queue", "infer", "reply"]; // any other is a part of infer

const milliseconds = (value) => `${value.toFixed(value < 100 ? 1 : 0)} ms`;

/** `call` is what `detect` gave, or null. */
export function showTimings(call) {
  byId("no-timings").hidden = Boolean(call);
  byId("total").textContent = call ? milliseconds(call.roundTrip) : "";
  byId("timings").replaceChildren(...(call ? timingRows(call) : []));
}

function timingRows({ stages, roundTrip }) {
  const timed = (name, time) => barRow(name, time / roundTrip, milliseconds(time));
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
