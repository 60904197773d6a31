// Against a real server. tests/deploy/test_node.py starts one, and says what Python's client got.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { setTimeout } from "node:timers/promises";

import { Client, type DetectResult, maskPixels, PixelFormat, status } from "../src";

const given = JSON.parse(readFileSync(process.env.ROISERVE_TEST_CASE!, "utf8"));
const client = new Client(given.address);
const photo = Buffer.from(given.photo, "base64");
const broken = Buffer.from("hello");
const raw = {
  data: Buffer.from(given.bgr, "base64"),
  width: 200,
  height: 150,
  format: PixelFormat.PIXEL_FORMAT_BGR,
};
after(() => client.close());

const summary = (result: DetectResult) => result.response?.width ?? result.error?.code;

test("a file and its raw pixels get the answer that Python's client gets", async () => {
  for (const image of [photo, new Uint8Array(photo), raw]) {
    const result = await client.detect(image, { minScore: 0.1, maxBoxes: 5, labels: ["red"] });
    const rows = result.detections.map(({ label, score, box }) => [label, score, box!.x1, box!.y2]);
    assert.deepEqual(rows, given.expected);
    assert.equal(result.modelDigest, given.digest);
  }
});

test("masks and keypoints are those that Python's client gets", async () => {
  const whole = new Client(given.wholeAddress);
  const [best] = (await whole.detect(photo, { minScore: 0.05 })).detections;
  const [bare] = (await whole.detect(photo, { minScore: 0.05, boxesOnly: true })).detections;
  whole.close();
  assert.equal(Buffer.from(maskPixels(best.mask!)).toString("base64"), given.mask);
  assert.deepEqual(best.keypoints.map(Object.values), given.keypoints);
  assert.deepEqual([bare.mask, bare.keypoints], [undefined, []]);
});

test("an image can be tiled", async () => {
  const { detections } = await client.detect(photo, { minScore: 0.01, tile: 64 });
  assert.ok(detections.length > 100);
  await assert.rejects(client.detect(photo, { tile: 5 }), { code: status.INVALID_ARGUMENT });
});

test("models are listed and chosen by name", async () => {
  const [, second] = await client.listModels();
  assert.deepEqual(second.labels, ["only"]);
  assert.equal((await client.detect(photo, { model: second.name })).model, "second");
});

test("failures have their codes", async () => {
  await assert.rejects(client.detect(broken), { code: status.INVALID_ARGUMENT });
  await assert.rejects(client.detect(photo, { model: "other" }), { code: status.NOT_FOUND });
  await assert.rejects(client.detect(photo, { timeoutMs: 0 }), { code: status.DEADLINE_EXCEEDED });
  await assert.rejects(client.detect("photo.jpg" as never), /a file's bytes/);
  await assert.rejects(client.detect(photo, { timeoutMs: NaN }), RangeError);
  assert.equal((await client.detect(photo, { timeoutMs: Number.MAX_SAFE_INTEGER })).width, 200);
  const stop = new AbortController();
  const call = client.detect(photo, { signal: stop.signal });
  stop.abort();
  await assert.rejects(call, { code: status.CANCELLED });
});

test("each image of a batch or a stream has its own result, in order", async () => {
  const images = Array.from({ length: 40 }, (_, index) => (index % 4 ? broken : raw));
  const expected = images.map((image) => (image === raw ? 200 : status.INVALID_ARGUMENT));
  assert.deepEqual((await client.detectBatch(images)).map(summary), expected);
  const streamed = [];
  for await (const result of client.detectStream(images)) streamed.push(summary(result));
  assert.deepEqual(streamed, expected);
});

test("a stream can be left, and reports a fault in its source", async () => {
  function* endless() {
    for (;;) yield photo;
  }
  for await (const result of client.detectStream(endless())) {
    assert.equal(summary(result), 200);
    break;
  }
  async function* camera() {
    yield photo;
    throw new Error("unplugged");
  }
  const results = client.detectStream(camera());
  assert.equal(summary((await results.next()).value!), 200);
  await assert.rejects(results.next(), /unplugged/);
});

test("a stream reads no further than its window", async () => {
  let read = 0;
  function* endless() {
    for (; ++read; ) yield broken;
  }
  const results = client.detectStream(endless());
  await results.next();
  await setTimeout(300);
  assert.equal(read, 16);
  await results.return();
});

test("a stream resumes after the server stops, and a slow reader loses no result", async () => {
  const stopping = new Client(given.flakyAddress);
  let count = 0;
  for await (const _ of stopping.detectStream(Array(25).fill(photo))) {
    count++;
    await setTimeout(5);
  }
  assert.equal(count, 25);
  const impatient = stopping.detectStream(Array(12).fill(photo), { retryForMs: 0 });
  for (count = 0; count < 10; count++) assert.equal((await impatient.next()).done, false);
  await assert.rejects(impatient.next(), { code: status.UNAVAILABLE });
  stopping.close();
});

test("a live camera is read only when the frame before has its result", async () => {
  let [read, answered] = [0, 0];
  function* camera() {
    for (; read < 5; yield photo) assert.equal(read++, answered);
  }
  for await (const _ of client.detectStream(camera(), { readAhead: 1 })) answered++;
  assert.equal(answered, 5);
  await assert.rejects(client.detectStream([], { readAhead: 0 }).next(), RangeError);
});

test("a request id is sent and read, with the timings", async () => {
  const { requestId, timings } = await client.detect(photo, { requestId: "mine-1" });
  assert.equal(requestId, "mine-1");
  assert.ok(timings.decode > 0 && timings.infer > timings.backbone);
  await assert.rejects(client.detect(photo, { requestId: "two words" }), RangeError);
});

test("mutual TLS and a token", async () => {
  const [ca, cert, key] = given.pem.map((path: string) => readFileSync(path));
  const tls = { ca, cert, key };
  const known = new Client(given.secureAddress, { tls, token: "ours" });
  const unknown = new Client(given.secureAddress, { tls });
  assert.equal((await known.detect(photo)).width, 200);
  await assert.rejects(unknown.detect(photo), { code: status.UNAUTHENTICATED });
  await assert.rejects(unknown.detectStream([photo]).next(), { code: status.UNAUTHENTICATED });
  const address = given.secureAddress.replace("localhost", "127.0.0.1");
  const listed = new Client(`ipv4:${address},${address}`, { tls, token: "ours" });
  assert.equal((await listed.detect(photo)).width, 200);
  listed.close();
  known.close();
  unknown.close();
});

test("UNAVAILABLE is tried again, even with more than 16 MiB in flight", async () => {
  const patient = new Client(given.flakyAddress);
  assert.deepEqual((await patient.detect(Buffer.alloc(20 << 20))).detections, []);
  patient.close();
});
