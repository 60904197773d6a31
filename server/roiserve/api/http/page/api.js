// Calls the server. Every failure is a `CallError`, whose message is for the user.

const MAX_IMAGE_BYTES = 64 << 20; // a browser may not read the refusal of a larger upload
const [BAD_REQUEST, UNAUTHORISED, TOO_LARGE] = [400, 401, 413];

let token = "";

export const hasToken = () => Boolean(token);

export function setToken(text) {
  token = text.trim().replace(/[^!-~]/g, " "); // a header holds only ASCII
}

export class CallError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.needsToken = status === UNAUTHORISED;
    this.canRetry = ![BAD_REQUEST, UNAUTHORISED, TOO_LARGE].includes(status);
  }
}

/** The reply's headers, and its body as `form`, which is "json" or "blob". */
async function ask(path, form, options = {}) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new CallError("the server cannot be reached");
  });
  if (!response.ok) throw new CallError(await causeOf(response), response.status);
  const body = await response[form]().catch(() => {
    throw new CallError("the server's reply cannot be read");
  });
  return { headers: response.headers, body };
}

async function causeOf(response) {
  if (response.status === UNAUTHORISED) {
    return token ? "the server does not accept this token" : "enter a token first";
  }
  const failure = await response.json().catch(() => ({})); // a proxy's errors are not JSON
  return failure.error ?? `the server answered with status ${response.status}`;
}

/** Posts a file. Settings that are undefined are left out. */
function upload(path, form, file, settings, signal) {
  const query = new URLSearchParams(Object.entries(settings).filter(([, x]) => x !== undefined));
  return ask(`${path}?${query}`, form, { method: "POST", body: file, signal });
}

export async function listModels(signal) {
  return (await ask("v1/models", "json", { signal })).body.models;
}

/** The number of a file's pages. It refuses a file that is not worth sending. */
export async function countPages(file, model, signal) {
  const refuse = (cause) => {
    throw new CallError(cause, BAD_REQUEST);
  };
  const start = await file.slice(0, 4).text().catch(() => {
    refuse("it is a folder, or it has changed since it was chosen");
  });
  if (start === "%PDF") refuse("the server takes only images. For a PDF, use roiserve detect");
  if (file.size > MAX_IMAGE_BYTES) refuse(`it is larger than ${MAX_IMAGE_BYTES >> 20} MiB`);
  const isTiff = start.startsWith("II") || start.startsWith("MM");
  return isTiff ? (await upload("page/count-pages", "json", file, { model }, signal)).body.pages : 1;
}

/** The upright image, as a decoded element. `settings` has `model`, `page` and `size`. */
export async function fetchPreview(file, settings, signal) {
  const { body } = await upload("page/preview", "blob", file, settings, signal);
  const image = Object.assign(new Image(), { src: URL.createObjectURL(body) });
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  return image;
}

/** The result, the milliseconds in each of the server's stages, and those of the whole call. */
export async function detect(file, settings, signal) {
  const started = performance.now();
  const { headers, body: result } = await upload("v1/detect", "json", file, settings, signal);
  const roundTrip = performance.now() - started;
  const timings = (headers.get("server-timing") ?? "").matchAll(/([^\s,]+);dur=([\d.]+)/g);
  const stages = new Map([...timings].map(([, stage, time]) => [stage, Number(time)]));
  return { result, stages, roundTrip };
}
