import { randomBytes } from "node:crypto";

import type { DetectResponse, DetectionServiceClient } from "./generated/roiserve/v1/detection";

const MAX_STUBS_PER_FRONT_END = 8; // the kernel deals connections at random

/** A call's use of one connection. */
export interface Lease {
  stub: DetectionServiceClient;
  /** Notes which front end a reply came from, if it says. */
  learn(response?: Partial<DetectResponse>): void;
  release(): void;
}

/** A client's connections. It has one, unless it is busy and its server has several front ends. */
export class Pool {
  /** Once there are several connections, this names them as one caller. */
  caller?: string;
  readonly #connect: (isApart: boolean) => DetectionServiceClient;
  /** The front end that last answered each, or the stub itself until one has. */
  readonly #frontEndOf = new Map<DetectionServiceClient, unknown>();
  readonly #calls = new Map<unknown, number>();
  #frontEnds = 1;
  #isClosed = false;

  constructor(connect: (isApart: boolean) => DetectionServiceClient) {
    this.#connect = connect;
    this.#add(false);
  }

  /** The connection whose front end has the fewest of this client's calls. */
  leastBusy(): Lease {
    const stub = this.#choose();
    const frontEnd = this.#frontEndOf.get(stub);
    this.#frontEndOf.delete(stub); // to the back, so that each is used
    this.#frontEndOf.set(stub, frontEnd);
    const count = (step: number) => this.#calls.set(frontEnd, (this.#calls.get(frontEnd) ?? 0) + step);
    count(1);
    return {
      stub,
      learn: (response) => {
        if (!response?.frontEnds) return;
        this.#frontEnds = response.frontEnds;
        this.#frontEndOf.set(stub, response.frontEnd);
      },
      release: () => count(-1),
    };
  }

  close(): void {
    this.#isClosed = true;
    for (const stub of this.#frontEndOf.keys()) stub.close();
  }

  #choose(): DetectionServiceClient {
    const load = (stub: DetectionServiceClient) => this.#calls.get(this.#frontEndOf.get(stub)) ?? 0;
    const best = [...this.#frontEndOf.keys()].reduce((a, b) => (load(b) < load(a) ? b : a));
    const isOneMissing = new Set(this.#frontEndOf.values()).size < this.#frontEnds;
    const hasRoom = this.#frontEndOf.size < MAX_STUBS_PER_FRONT_END * this.#frontEnds;
    if (!load(best) || !isOneMissing || !hasRoom || this.#isClosed) return best;
    this.caller ??= randomBytes(8).toString("hex");
    return this.#add(true);
  }

  #add(isApart: boolean): DetectionServiceClient {
    const stub = this.#connect(isApart);
    this.#frontEndOf.set(stub, stub);
    return stub;
  }
}
