"""Loaded through PYTHONPATH into a builder under test. A source's `fault.json` says how its conversion goes wrong."""

import dataclasses
import gc
import json
import os
import sys
import time
from pathlib import Path


def _misbehave(fault, conversion):
    if "hold" in fault:
        Path(fault["hold"]).write_text(str(os.getpid()))
        while Path(fault["hold"]).exists():
            time.sleep(0.05)
    if "signal" in fault:
        print("last words", flush=True)
        os.kill(os.getpid(), fault["signal"])
    if "signal_once_tagged" in fault:
        from builder_service.job.child import Job

        ask = Job.ask
        Job.ask = lambda job, question: ask(job, question) or os.kill(os.getpid(), fault["signal_once_tagged"])
    if "allocate" in fault:
        ballast = b"x" * fault["allocate"]
        time.sleep(len(ballast))
    if "swap" not in fault:
        return conversion
    stack = list(conversion.tensors)[-1]
    tensors = dict(conversion.tensors[stack])
    first, second = fault["swap"]
    tensors[first], tensors[second] = tensors[second], tensors[first]
    return dataclasses.replace(conversion, tensors={**conversion.tensors, stack: tensors})


def _plant():
    gc.disable()  # As the fork server does for its own imports, after which it collects again.
    from builder_service import convert

    plan = convert.plan_conversion

    def faulty_plan(location, options, **named):
        # A build is shown only links to the files that it reads.
        path = Path(location, "config.json").resolve().with_name("fault.json")
        fault = json.loads(path.read_text()) if path.exists() else {}
        conversion = plan(location, options, **named)
        return _misbehave(fault, conversion) if fault.get("dtype", conversion.dtype) == conversion.dtype else conversion

    convert.plan_conversion = faulty_plan


if "builder_service.job.pipeline" in sys.orig_argv:
    _plant()
