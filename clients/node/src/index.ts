/** The Node.js client of roiserve. A failed call rejects with grpc-js's `ServiceError`. */

import { PassThrough } from "node:stream";

import * as grpc from "@grpc/grpc-js";

import {
  DetectionServiceClient,
  DetectRequest,
  type DetectResponse,
  type DetectResult,
  type Model,
  type RawImage,
  type StreamDetectResponse,
} from "./generated/roiserve/v1/detection";

export { status, type ServiceError } from "@grpc/grpc-js";
export { PixelFormat } from "./generated/roiserve/v1/detection";
export type { Box, Detection, Status } from "./generated/roiserve/v1/detection";
export type { DetectResponse, DetectResult, Model, RawImage };

/** A file's bytes, or pixels that are already decoded. */
export type Image = Uint8Array | RawImage;

export interface ClientOptions {
  /** The deadline of each call that gives none. By default, five minutes. Streams have none. */
  timeoutMs?: number;
  /** A bearer token that the server accepts. */
  token?: string;
  /** `{}` trusts the public authorities. `cert` and `key` are for mutual TLS. All are PEM. */
  tls?: { ca?: Buffer; cert?: Buffer; key?: Buffer };
}

export interface CallOptions {
  timeoutMs?: number;
  /** Cancels the call. */
  signal?: AbortSignal;
}

export interface DetectOptions extends CallOptions {
  /** A name from `listModels`. By default, the first. */
  model?: string;
  /** Boxes that score less are left out. By default, 0.5. */
  minScore?: number;
  /** By default, the model's limit. */
  maxBoxes?: number;
  /** The classes to look for. By default, all. */
  labels?: string[];
}

const WINDOW = 16;
const LONGEST_TIMEOUT_MS = 2 ** 31 - 1;

const retryPolicy = {
  maxAttempts: 5,
  initialBackoff: "0.2s",
  maxBackoff: "2s",
  backoffMultiplier: 2,
  retryableStatusCodes: ["UNAVAILABLE"],
};

const channelOptions: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": -1,
  "grpc.per_rpc_retry_buffer_size": 65 << 20,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.keepalive_time_ms": 60_000,
  "grpc.service_config": JSON.stringify({
    loadBalancingConfig: [{ round_robin: {} }],
    methodConfig: [
      {
        name: ["Detect", "BatchDetect", "ListModels"].map((method) => ({
          service: DetectionServiceClient.serviceName,
          method,
        })),
        retryPolicy,
      },
    ],
  }),
};

const loopback = /^(ipv4:)?((localhost|127(\.\d+){3}|\[::1\])(:\d+)?,?)+$/;

type Unary<Request, Response> = (
  request: Request,
  metadata: grpc.Metadata,
  options: grpc.CallOptions,
  done: (error: grpc.ServiceError | null, response: Response) => void,
) => grpc.ClientUnaryCall;

export class Client {
  readonly #stub: DetectionServiceClient;
  readonly #metadata = new grpc.Metadata();
  readonly #timeoutMs: number;

  /** `target` is "host:port". Calls take turns among the name's addresses. */
  constructor(target = "localhost:50051", { timeoutMs = 300_000, token, tls }: ClientOptions = {}) {
    const credentials = tls
      ? grpc.credentials.createSsl(tls.ca, tls.key, tls.cert)
      : grpc.credentials.createInsecure();
    this.#stub = new DetectionServiceClient(target, credentials, {
      ...channelOptions,
      "grpc.enable_http_proxy": loopback.test(target) ? 0 : 1,
    });
    this.#timeoutMs = timeoutMs;
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /** Finds the objects in one image. Boxes are in pixels of the upright image, best first. */
  async detect(image: Image, options: DetectOptions = {}): Promise<DetectResponse> {
    return this.#call(this.#stub.detect, request(image, options), options);
  }

  /** At most 256 images and 64 MiB. Each has its own `response` or `error`. */
  async detectBatch(images: Image[], options: DetectOptions = {}): Promise<DetectResult[]> {
    const requests = images.map((image) => request(image, options));
    return (await this.#call(this.#stub.batchDetect, { requests }, options)).results;
  }

  /**
   * Yields each frame's result, in order, and reads at most 16 frames ahead. If the server stops,
   * this throws `UNAVAILABLE`, and the frames with no result are the caller's to send again.
   */
  async *detectStream(
    images: Iterable<Image> | AsyncIterable<Image>,
    options: DetectOptions = {},
  ): AsyncGenerator<DetectResult, void> {
    options.signal?.throwIfAborted();
    const call = this.#stub.streamDetect(this.#metadata, deadline(options.timeoutMs ?? Infinity));
    const faults: unknown[] = [];
    let [unanswered, left, wake] = [0, false, () => {}];
    async function send() {
      try {
        for await (const image of images) {
          if (left) return;
          call.write({ request: request(image, options) });
          if (++unanswered >= WINDOW) await new Promise<void>((resolve) => (wake = resolve));
          if (left) return;
        }
      } catch (fault) {
        faults.push(fault); // thrown once the frames before it have been answered
      }
      call.end();
    }
    void send();
    const cancel = () => call.cancel();
    options.signal?.addEventListener("abort", cancel);
    // An error destroys a Node stream with all that it has buffered, so results wait in another.
    const responses = new PassThrough({ objectMode: true });
    call.on("data", (response) => responses.write(response));
    call.on("error", (error) => faults.unshift(error));
    call.on("status", () => setImmediate(() => responses.end()));
    try {
      for await (const response of responses as AsyncIterable<StreamDetectResponse>) {
        yield response.result ?? {};
        unanswered--;
        wake();
      }
    } finally {
      left = true;
      wake();
      options.signal?.removeEventListener("abort", cancel);
      cancel();
    }
    if (faults.length) throw faults[0];
  }

  /** The first answers calls that name none. */
  async listModels(options: CallOptions = {}): Promise<Model[]> {
    return (await this.#call(this.#stub.listModels, {}, options)).models;
  }

  close(): void {
    this.#stub.close();
  }

  #call<Request, Response>(
    method: Unary<Request, Response>,
    message: Request,
    { timeoutMs = this.#timeoutMs, signal }: CallOptions,
  ): Promise<Response> {
    signal?.throwIfAborted();
    return new Promise((resolve, reject) => {
      const cancel = () => call.cancel();
      const limit = deadline(timeoutMs);
      const call = method.call(this.#stub, message, this.#metadata, limit, (error, response) => {
        signal?.removeEventListener("abort", cancel);
        if (error) reject(error);
        else resolve(response);
      });
      signal?.addEventListener("abort", cancel);
    });
  }
}

function deadline(timeoutMs: number): grpc.CallOptions {
  if (typeof timeoutMs !== "number" || Number.isNaN(timeoutMs)) {
    throw new RangeError(`timeoutMs must be a number, not ${timeoutMs}`);
  }
  return { deadline: timeoutMs > LONGEST_TIMEOUT_MS ? Infinity : Date.now() + timeoutMs };
}

/** It copies the bytes, since a camera may fill the same buffer again before they are sent. */
function request(image: Image, { model, minScore, maxBoxes, labels }: DetectOptions): DetectRequest {
  if (labels?.length === 0) throw new RangeError("labels is empty; for every class, leave it out");
  const settings = { model, minScore, maxBoxes, labels };
  if (image instanceof Uint8Array) {
    return DetectRequest.fromPartial({ ...settings, image: Buffer.from(image) });
  }
  if (!(image?.data instanceof Uint8Array)) {
    throw new TypeError("an image must be a file's bytes, or { data, width, height, format }");
  }
  const rawImage = { ...image, data: Buffer.from(image.data) };
  return DetectRequest.fromPartial({ ...settings, rawImage });
}
