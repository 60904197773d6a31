// Holds the page's state, calls the server, and answers the user's actions.

import { byId, showCall, showError, showObjects, showSnippets } from "./views.js";

const MAX_IMAGE_BYTES = 64 << 20; // a browser may not read the refusal of a larger upload

let token = "";
let models = [];
let file = null;
let call = null; // the last call that succeeded for this file and model
let underWay = new AbortController();

const chosenModel = () => models[byId("model").selectedIndex];
const tileSetting = () => (byId("tile").value ? { tile: Number(byId("tile").value) } : {});

/** Fetches from our own server. A failure throws an error whose message is for the user. */
async function ask(path, options = {}) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("the server cannot be reached, or the file cannot be read");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    byId("token").focus();
    throw new Error(token ? "the server does not accept this token" : "enter a token first");
  }
  const failure = await response.json().catch(() => ({})); // a proxy's errors are not JSON
  throw new Error(failure.error ?? `the server answered with status ${response.status}`);
}

async function loadModels() {
  ({ models } = await (await ask("v1/models")).json());
  const chosen = byId("model").value;
  const options = models.map(({ name }) => new Option(name, name, false, name === chosen));
  byId("model").replaceChildren(...options);
  byId("sign-in").hidden = true;
  redraw();
}

/** Detects at the model's lowest score, so that the slider needs no further call. */
async function callServer(signal) {
  if (file.size > MAX_IMAGE_BYTES) throw new Error(`it is larger than ${MAX_IMAGE_BYTES >> 20} MiB`);
  if (!chosenModel()) await loadModels();
  const { name, labels, min_score } = chosenModel();
  const query = new URLSearchParams({ model: name, min_score, ...tileSetting() });
  const upload = { method: "POST", body: file, signal };

  const started = performance.now();
  const response = await ask(`v1/detect?${query}`, upload);
  const result = await response.json();
  const roundTrip = performance.now() - started;

  const timings = (response.headers.get("server-timing") ?? "").matchAll(/([^\s,]+);dur=([\d.]+)/g);
  const stages = new Map([...timings].map(([, stage, time]) => [stage, Number(time)]));
  const preview = await (await ask(`page/preview?${query}`, upload)).blob();
  return { fileName: file.name, labels, result, preview, stages, roundTrip };
}

async function detect(newFile = file) {
  if (!newFile) return redraw();
  file = newFile;
  underWay.abort();
  const { signal } = (underWay = new AbortController());
  byId("stage").ariaBusy = "true";

  const outcome = await callServer(signal).catch((error) => error);
  if (signal.aborted) return; // a newer call has taken over
  const hasFailed = outcome instanceof Error;
  call = hasFailed ? null : outcome;
  showError(hasFailed ? `Nothing was detected in ${file.name}: ${outcome.message}` : "");
  showCall(call);
  redraw();
  byId("stage").ariaBusy = "false";
}

function redraw() {
  const slider = byId("min-score");
  slider.min = Math.ceil(100 * (chosenModel()?.min_score ?? 0) - 1e-4) / 100;
  const minScore = slider.valueAsNumber;
  byId("shown-score").textContent = minScore.toFixed(2);
  showObjects(call, minScore);
  showSnippets({
    settings: { model: chosenModel()?.name ?? "", min_score: minScore, ...tileSetting() },
    fileName: file?.name ?? "photo.jpg",
    needsToken: Boolean(token) || !byId("sign-in").hidden,
  });
}

async function start() {
  try {
    await loadModels();
    showError("");
    await detect();
  } catch (error) {
    const isAskingForFirstToken = !token && !byId("sign-in").hidden;
    showError(isAskingForFirstToken ? "" : `The models cannot be listed: ${error.message}.`);
    redraw();
  }
}

function takeFirstOf(files) {
  if (files.length) detect(files[0]);
  else showError("That is not a file. Save the picture first, and then drop or choose it.");
}

byId("choose").onclick = byId("invitation").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  takeFirstOf(target.files);
  target.value = ""; // so that the same file can be chosen again
};
byId("model").onchange = byId("tile").onchange = () => detect();
byId("min-score").oninput = redraw;
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token = byId("token").value.trim().replace(/[^!-~]/g, " "); // a header holds only ASCII
  start();
};
document.onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length) takeFirstOf(clipboardData.files);
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  takeFirstOf(event.dataTransfer.files);
};

start();
