"""Calls a server through KServe's stock REST client, and prints what it got as JSON."""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def detect(client, data, is_binary):
    tensor = InferInput("image", [1], "BYTES")
    tensor.set_data_from_numpy(np.array([data], dtype=object), binary_data=is_binary)
    request = InferRequest("seeded", [tensor], parameters={"binary_data_output": is_binary})
    response = await client.infer(url, request, model_name="seeded")
    outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
    names = [name.decode() if isinstance(name, bytes) else name for name in outputs["labels"]]
    return list(zip(names, outputs["scores"], outputs["boxes"], strict=True))


async def main():
    client = InferenceRESTClient(RESTConfig(protocol="v2", timeout=300))
    return {
        "health": [
            await client.is_server_live(url),
            await client.is_server_ready(url),
            await client.is_model_ready(url, "second"),
        ],
        "plain": [
            await detect(client, photo, is_binary=True),
            await detect(client, base64.b64encode(photo), is_binary=False),
        ],
    }


url, photo = sys.argv[1], Path(sys.argv[2]).read_bytes()
print(json.dumps(asyncio.run(main())))
