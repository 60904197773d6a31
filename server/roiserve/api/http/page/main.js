// Holds the page's state, and joins its parts. `run` is the whole story of one image.

import * as api from "./api.js";
import { chosenModel, chosenTile, readMinScore, showModels } from "./controls.js";
import { byId } from "./dom.js";
import { saveDrawing, saveJson } from "./downloads.js";
import { listenForFiles } from "./file_input.js";
import { area, contains, normalised } from "./geometry.js";
import { listenForGestures } from "./gestures.js";
import { showNote, showProblem, showProgress } from "./messages.js";
import { listenToObjectList, markRow, showObjects } from "./object_list.js";
import { highlight, showCaptions, showOverlay } from "./overlay.js";
import { Picture } from "./picture.js";
import { listenToCopyButtons, showSnippets } from "./snippets.js";
import { Stepper } from "./stepper.js";
import { showTimings } from "./timings.js";
import { isZoomed, onViewChange, setImageSize, zoomToBox, zoomToFit } from "./viewport.js";

let files = [];
let picture = null;
let call = null; // the successful call for that picture
let detections = []; // those of the call that reach the minimum score
let chosen = null; // one of those
let underWay = new AbortController();

const fileStepper = new Stepper(byId("files"), openFile);
const pageStepper = new Stepper(byId("pages"), run);
const currentFile = () => files[fileStepper.number - 1];
const currentPage = () => (pageStepper.count > 1 ? pageStepper.number : undefined);
const currentName = () => currentFile().name + (currentPage() ? `, page ${currentPage()}` : "");

// Calling.

function openFile() {
  pageStepper.reset(0);
  run();
}

/** Lists the models, and detects in the current page of the current file, if there is one. */
async function run() {
  underWay.abort();
  const { signal } = (underWay = new AbortController());
  showProblem("");
  showNote("");
  showCall(null);
  try {
    if (currentFile()) showProgress(`Opening ${currentName()}`);
    await refreshModels(signal);
    if (currentFile()) await detect(currentFile(), chosenModel(), signal);
  } catch (error) {
    if (signal.aborted) return; // it was cancelled, or a newer call has taken over
    reportFailure(error);
  }
  endCall();
}

/** Asked before every call, since the server may have been restarted with other models. */
async function refreshModels(signal) {
  const models = await unlessAborted(api.listModels(signal), signal);
  const before = chosenModel()?.name;
  showModels(models);
  byId("sign-in").hidden = true;
  const now = chosenModel()?.name;
  if (!now) throw new api.CallError("the server has not loaded a model yet");
  if (before && before !== now) {
    showNote(`The server no longer has the model “${before}”, so “${now}” is used.`);
  }
}

async function detect(file, model, signal) {
  if (!pageStepper.count) {
    pageStepper.reset(await unlessAborted(api.countPages(file, model.name, signal), signal));
  }
  const page = currentPage();
  // A model chooses a raster's bands, so another one may see another picture.
  const isSameModel = picture?.model.name === model.name && picture.model.version === model.version;
  if (!(isSameModel && picture.isOf(file, page))) {
    showPicture(await unlessAborted(Picture.fetch(file, page, model, signal), signal));
  }
  showProgress(`Detecting with ${model.name}`);
  // At the model's lowest score, so that the slider needs no further call.
  const settings = { model: model.name, min_score: model.min_score, tile: chosenTile(), page };
  showCall(await unlessAborted(api.detect(file, settings, signal), signal));
}

/** A step may finish in spite of its signal, and must not then show its result. */
async function unlessAborted(step, signal) {
  const value = await step;
  signal.throwIfAborted();
  return value;
}

function reportFailure({ message, needsToken, canRetry = true }) {
  if (needsToken) {
    byId("sign-in").hidden = false;
    byId("token").focus();
    if (!currentFile() && !api.hasToken()) return; // the form says it all
  }
  const what = currentFile() ? `${currentName()} could not be processed` : "No model is available";
  showProblem(`${what}: ${message}.`, { canRetry });
}

function cancel() {
  underWay.abort();
  showProblem(`The call for ${currentName()} was cancelled.`, { canRetry: true, isError: false });
  endCall();
  byId("retry").focus();
}

function endCall() {
  if (!picture?.isOf(currentFile(), currentPage())) showPicture(null);
  showProgress("");
  if (!call) redraw();
}

// Showing.

function showPicture(newPicture) {
  const keepsView = newPicture && picture?.isOf(newPicture.file, newPicture.page);
  picture = newPicture;
  byId("figure").hidden = byId("tools").hidden = !picture;
  byId("invitation").hidden = Boolean(picture);
  if (!picture) return;
  picture.show();
  byId("title").textContent = currentName();
  if (keepsView) return;
  setImageSize(picture.size);
  zoomToFit();
}

function showCall(newCall) {
  call = newCall;
  byId("save-picture").disabled = byId("save-json").disabled = !call;
  byId("size").textContent = call ? `${call.result.width} × ${call.result.height}` : "";
  if (call) setImageSize(call.result);
  showTimings(call);
  redraw();
  sharpenIfZoomed();
}

function redraw() {
  const minScore = readMinScore();
  detections = call?.result.detections.filter(({ score }) => score >= minScore) ?? [];
  if (!detections.includes(chosen)) chosen = null;
  showObjects(detections, { count: call ? detections.length : "", hint: whyNoObjects() });
  markRow(chosen);
  showOverlay(detections, call?.result, chosen);
  showSnippets({
    settings: {
      model: chosenModel()?.name,
      min_score: minScore,
      tile: chosenTile(),
      page: currentPage(),
    },
    fileName: currentFile()?.name ?? "photo.jpg",
    needsToken: api.hasToken() || !byId("sign-in").hidden,
  });
}

function whyNoObjects() {
  if (!call) return "What the model finds is listed here.";
  const [best] = call.result.detections;
  if (!best) return "The model found nothing.";
  const score = (Math.floor(100 * best.score) / 100).toFixed(2); // where the slider would show it
  return `Nothing reaches this score. The best is ${best.label}, at ${score}.`;
}

function choose(detection) {
  chosen = detection;
  markRow(chosen);
  highlight(chosen);
}

/** The smallest object under a point of the picture, so that one inside another can be picked. */
function objectAt(point) {
  const hits = detections.filter(({ box }) => contains(normalised(box, call.result), point));
  return hits.sort((a, b) => area(a.box) - area(b.box))[0] ?? null;
}

function sharpen() {
  return picture.sharpen(call.result.width).catch(({ message }) => {
    showNote(`A sharper picture cannot be fetched: ${message}.`);
  });
}

function sharpenIfZoomed() {
  if (call && isZoomed() && !picture.hasFailedToSharpen) sharpen();
}

// Listening.

listenForFiles((newFiles) => {
  if (!newFiles.length) return showNote("That is not a file. Save the picture, and then drop it.");
  files = newFiles;
  fileStepper.reset(files.length);
  openFile();
});
listenToObjectList({
  onChoose(detection) {
    choose(detection);
    if (detection) zoomToBox(normalised(detection.box, call.result));
    else zoomToFit();
  },
  onPoint: (detection) => highlight(chosen ?? detection),
});
listenForGestures((point) => {
  const detection = point && objectAt(point);
  choose(detection === chosen ? null : detection);
});
listenToCopyButtons();
onViewChange(showCaptions);
onViewChange(sharpenIfZoomed);

byId("model").onchange = byId("tile").onchange = byId("retry").onclick = run;
byId("cancel").onclick = cancel;
byId("min-score").oninput = redraw;
byId("show-captions").onchange = showCaptions;
byId("save-json").onclick = () => saveJson(picture, { ...call.result, detections });
byId("save-picture").onclick = async () => {
  const drawing = [picture, { ...call.result, detections }, byId("show-captions").checked];
  if (byId("save-picture").ariaBusy) return;
  byId("save-picture").ariaBusy = "true";
  showNote("");
  await sharpen();
  await saveDrawing(...drawing).finally(() => (byId("save-picture").ariaBusy = null));
};
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  api.setToken(byId("token").value);
  run();
};
window.onfocus = () => {
  if (!currentFile()) run(); // the user may be back from restarting the server
};

run();
