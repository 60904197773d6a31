/** The Node.js client of roiserve. A failed call rejects with grpc-js's `ServiceError`. */

import { PassThrough } from "node:stream";
import { setTimeout } from "node:timers/promises";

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
import { Frames } from "./frames";
import { Pool } from "./pool";

export { maskPixels } from "./masks";
export { status, type ServiceError } from "@grpc/grpc-js";
export { PixelFormat } from "./generated/roiserve/v1/detection";
export type { Box, Detection, Keypoint, Mask, Status } from "./generated/roiserve/v1/detection";
export type { DetectResponse, DetectResult, Model, RawImage };

/** A file's bytes, or pixels that are already decoded. */
export type Image = Uint8Array | RawImage;

export interface ClientOptions {
  /** The deadline of each call that gives none. By default, five minutes. Streams have none. */
  timeoutMs?: number;
  /** A bearer token that the server accepts. */
  token?: string;
  /** `{}` trusts the public authorities. `cert` and `key` are for mutual TLS. All are PEM. */
  tls?: {
    ca?: Buffer;
    cert?: Buffer;
    key?: Buffer;
    /** The name in the server's certificate. By default, the target's first host. */
    serverName?: string;
  };
}

export interface CallOptions {
  timeoutMs?: number;
  /** Cancels the call. */
  signal?: AbortSignal;
  /** An id for the server's log, of up to 64 letters, digits and ._- marks. */
  requestId?: string;
}

export interface DetectOptions extends CallOptions {
  /** A name from `listModels`. Without one, the server's default model answers. */
  model?: string;
  /**
   * Boxes that score less are left out. By default, 0.5. An object gives one for each label, with
   * "*" for the other classes.
   */
  minScore?: number | Record<string, number>;
  /** By default, the model's limit. */
  maxBoxes?: number;
  /** The classes to look for. By default, all. */
  labels?: string[];
  /** Leaves out masks and keypoints, which saves their time on a CPU. */
  boxesOnly?: boolean;
  /**
   * Cuts a large image into tiles whose longer side spans this many pixels, to find small objects.
   * 0 runs it whole. By default, the model's `tile`.
   */
  tile?: number;
  /** Which page of a TIFF to read, from 1. A file of several pages needs it. */
  page?: number;
  /** The bands to show as red, green and blue, or one as grey, from 1. By default, the model's. */
  bands?: number[];
  /** The sample values of black and white. By default, the model's, or what suits the image. */
  range?: [low: number, high: number];
}

export interface StreamOptions extends DetectOptions {
  /** The most frames that are read and have no result. By default 16. A live camera wants 1. */
  readAhead?: number;
  /** How long to try to reach a server again. By default 3 s, and five minutes after a result. */
  retryForMs?: number;
}

const FIRST_RETRY_MS = 3000;
const RESTART_MS = 300_000;
const PLAIN_ID = /^[\w.-]{1,64}$/;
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
  // A call whose message does not fit in these is not tried again.
  "grpc.retry_buffer_size": Number.MAX_SAFE_INTEGER,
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

const firstHostOfList = /^ipv[46]:\[?([^,\]]+?)\]?(?::\d+)?,/;
const loopback = /^(ipv4:)?((localhost|127(\.\d+){3}|\[::1\])(:\d+)?,?)+$/;

type Unary<Request, Response> = (
  request: Request,
  metadata: grpc.Metadata,
  options: grpc.CallOptions,
  done: (error: grpc.ServiceError | null, response: Response) => void,
) => grpc.ClientUnaryCall;

export class Client {
  readonly #pool: Pool;
  readonly #metadata = new grpc.Metadata();
  readonly #timeoutMs: number;
  #isClosed = false;

  /** `target` is "host:port". Calls take turns among the name's addresses. */
  constructor(target = "localhost:50051", { timeoutMs = 300_000, token, tls }: ClientOptions = {}) {
    const credentials = tls
      ? grpc.credentials.createSsl(tls.ca, tls.key, tls.cert)
      : grpc.credentials.createInsecure();
    // gRPC would check the certificate against the whole of a list of addresses.
    const serverName = tls && (tls.serverName ?? firstHostOfList.exec(target)?.[1]);
    const connect = (isApart: boolean) =>
      new DetectionServiceClient(target, credentials, {
        ...channelOptions,
        "grpc.enable_http_proxy": loopback.test(target) ? 0 : 1,
        "grpc.use_local_subchannel_pool": Number(isApart),
        ...(serverName && { "grpc.ssl_target_name_override": serverName }),
      });
    this.#pool = new Pool(connect);
    this.#timeoutMs = timeoutMs;
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  /** Finds the objects in one image. Boxes are in pixels of the upright image, best first. */
  async detect(image: Image, options: DetectOptions = {}): Promise<DetectResponse> {
    return this.#call((stub) => stub.detect, request(image, options), options);
  }

  /** At most 256 images and 64 MiB. Each has its own `response` or `error`. */
  async detectBatch(images: Image[], options: DetectOptions = {}): Promise<DetectResult[]> {
    const requests = images.map((image) => request(image, options));
    return (await this.#call((stub) => stub.batchDetect, { requests }, options)).results;
  }

  /**
   * Yields each frame's result, in order. If the server goes away, this reconnects, and sends the
   * frames with no result again.
   */
  async *detectStream(
    images: Iterable<Image> | AsyncIterable<Image>,
    options: StreamOptions = {},
  ): AsyncGenerator<DetectResult, void> {
    const { signal, readAhead = 16, retryForMs } = options;
    signal?.throwIfAborted();
    const metadata = this.#metadataWith(options.requestId);
    const limit = deadline(options.timeoutMs ?? Infinity);
    const frames = new Frames(readAhead);
    void frames.read(images, (image) => request(image, options));
    let [patienceMs, failingSince] = [retryForMs ?? FIRST_RETRY_MS, Infinity];
    try {
      for (let failures = 0; ; failures++) {
        try {
          for await (const result of this.#results(frames, metadata, limit, signal)) {
            [patienceMs, failingSince, failures] = [retryForMs ?? RESTART_MS, Infinity, 0];
            yield result;
            frames.answered();
          }
          break;
        } catch (error) {
          failingSince = Math.min(failingSince, Date.now());
          const pauseMs = Math.min(1000, 50 * 2 ** failures);
          const isOutOfTime = Date.now() + pauseMs > failingSince + patienceMs;
          if (isOutOfTime || signal?.aborted || this.#isClosed || !isUnserved(error)) throw error;
          await setTimeout(pauseMs, undefined, { signal });
        }
      }
    } finally {
      frames.abandon();
    }
    if (frames.faults.length) throw frames.faults[0];
  }

  /** The default model comes first, if there is one. */
  async listModels(options: CallOptions = {}): Promise<Model[]> {
    return (await this.#call((stub) => stub.listModels, {}, options)).models;
  }

  close(): void {
    this.#isClosed = true;
    this.#pool.close();
  }

  /** One call of a stream. It throws its error after the results that came before. */
  async *#results(
    frames: Frames,
    metadata: grpc.Metadata,
    limit: grpc.CallOptions,
    signal?: AbortSignal,
  ): AsyncGenerator<DetectResult, void> {
    const lease = this.#pool.leastBusy();
    const call = lease.stub.streamDetect(metadata, limit);
    const cancel = () => call.cancel();
    signal?.addEventListener("abort", cancel);
    // An error destroys a Node stream with all that it has buffered, so results wait in another.
    const responses = new PassThrough({ objectMode: true });
    let failure: unknown;
    call.on("data", (response) => responses.write(response));
    call.on("error", (error) => (failure ??= error));
    call.on("status", () => setImmediate(() => responses.end()));
    frames.sendTo(call);
    try {
      for await (const response of responses as AsyncIterable<StreamDetectResponse>) {
        lease.learn(response.result?.response);
        yield response.result ?? {};
      }
    } finally {
      lease.release();
      frames.sendTo(undefined);
      signal?.removeEventListener("abort", cancel);
      cancel();
    }
    if (failure) throw failure;
  }

  #metadataWith(requestId?: string): grpc.Metadata {
    const metadata = this.#metadata.clone();
    if (this.#pool.caller) metadata.set("x-roiserve-caller", this.#pool.caller);
    if (requestId === undefined) return metadata;
    if (!PLAIN_ID.test(requestId)) {
      throw new RangeError("requestId must be 1 to 64 letters, digits, dots, dashes or underscores");
    }
    metadata.set("x-request-id", requestId);
    return metadata;
  }

  #call<Request, Response>(
    methodOf: (stub: DetectionServiceClient) => Unary<Request, Response>,
    message: Request,
    { timeoutMs = this.#timeoutMs, signal, requestId }: CallOptions,
  ): Promise<Response> {
    signal?.throwIfAborted();
    return new Promise((resolve, reject) => {
      const cancel = () => call.cancel();
      const limit = deadline(timeoutMs);
      const metadata = this.#metadataWith(requestId);
      const { stub, learn, release } = this.#pool.leastBusy();
      const call = methodOf(stub).call(stub, message, metadata, limit, (error, response) => {
        const reply = response as Partial<DetectResponse & { results: DetectResult[] }> | undefined;
        learn(reply?.results?.[0]?.response ?? reply);
        release();
        signal?.removeEventListener("abort", cancel);
        if (error) reject(error);
        else resolve(response);
      });
      signal?.addEventListener("abort", cancel);
    });
  }
}

/** Whether another try may do. A stopping server cancels the calls that it has not looked at. */
function isUnserved(error: unknown): boolean {
  const { code } = error as grpc.ServiceError;
  return code === grpc.status.UNAVAILABLE || code === grpc.status.CANCELLED;
}

function deadline(timeoutMs: number): grpc.CallOptions {
  if (typeof timeoutMs !== "number" || Number.isNaN(timeoutMs)) {
    throw new RangeError(`timeoutMs must be a number, not ${timeoutMs}`);
  }
  return { deadline: timeoutMs > LONGEST_TIMEOUT_MS ? Infinity : Date.now() + timeoutMs };
}

/** It copies the bytes, since a camera may fill the same buffer again before they are sent. */
function request(image: Image, options: DetectOptions): DetectRequest {
  if (options.labels?.length === 0) {
    throw new RangeError("labels is empty; for every class, leave it out");
  }
  const { "*": minScore, ...classMinScores } =
    typeof options.minScore === "number" ? { "*": options.minScore } : (options.minScore ?? {});
  const settings = { ...options, minScore, classMinScores }; // a message takes only its own fields
  if (image instanceof Uint8Array) {
    return DetectRequest.fromPartial({ ...settings, image: Buffer.from(image) });
  }
  if (!(image?.data instanceof Uint8Array)) {
    throw new TypeError("an image must be a file's bytes, or { data, width, height, format }");
  }
  const rawImage = { ...image, data: Buffer.from(image.data) };
  return DetectRequest.fromPartial({ ...settings, rawImage });
}
