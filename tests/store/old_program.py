"""A user's program, written against 0.1. It runs on that release's client, and prints what it got."""

import asyncio
import dataclasses
import json
import sys
from pathlib import Path

import numpy as np

import enginehouse

GREEDY = {"max_tokens": 8, "temperature": 0}


async def _generate_async(prompt):
    async with enginehouse.AsyncClient() as client:
        return (await client.generate("tiny", prompt, **GREEDY)).token_ids


def main(model, lora, out, prompt):
    got = {"client": enginehouse.__file__}
    with enginehouse.Client() as client:
        got["stored"] = {
            table: client.generate("tiny", prompt, prompt_table=table or None, **GREEDY).token_ids
            for table in ("", "table")
        }
        got["streamed"] = [token for delta in client.stream("tiny", prompt, **GREEDY) for token in delta.token_ids]
        got["async"] = asyncio.run(_generate_async(prompt))
        got["builds"] = {build.id: build.state for build in client.list_builds()}

        job = client.build(model, "new", upload=True, dtype="float32", max_lora_rank=8, max_virtual_tokens=4)
        got["artifact"] = (artifact := job.wait()).digest, artifact.verification.kind
        got["stages"] = list(dict.fromkeys(event.stage for event in job.watch()))
        client.tag("new", "new:v1")
        got["state"] = client.load("new", "new:v1", max_batch_size=4).state
        client.put_lora("new", "lora", lora)
        client.put_prompt_table("new", "table", np.ones((2, 64), np.float32))
        got["adapters"] = [adapter.name for adapter in client.list_adapters("new")]
        requests = [{"prompt": prompt, **adapter} for adapter in ({}, {"lora": "lora"}, {"prompt_table": "table"})]
        got["new"] = [result.token_ids for result in client.generate_many("new", requests, ignore_eos=True, **GREEDY)]
        got["pulled"] = [dataclasses.astuple(file) for file in client.pull("tiny", out).files]
        got["listed"] = sorted({artifact.name for artifact in client.list_artifacts()})
        try:
            client.generate("absent", prompt)
        except enginehouse.Error as error:
            got["refusal"] = error.code.name, error.reason
    print(json.dumps(got))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), json.loads(sys.argv[4]))
