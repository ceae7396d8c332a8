"""Speculative decoding, on the native executor in this process. Prints one JSON line for each case.

python -m benchmarks.speculation speed [--shape llama-3.1-8b] [--loads 1 16 256 2048]
python -m benchmarks.speculation acceptance MODEL_FOLDER DRAFTER_FOLDER

Random weights accept nothing, so `speed` runs a CONSTRUCTED pair. The model's layers add little, and its head makes it
repeat its last token with the probability `--repeats`. Its EAGLE-3 head has the published size, passes the model's
state on, and so is right until the token changes. Every draft is really drawn and checked, but the acceptance says
nothing about trained heads. The pair takes the model's size on disk.
"""

import argparse
import gc
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.direct import drive
from builder_service.convert import plan_conversion
from builder_service.drafters.plan import plan_drafter
from builder_service.verify.prompts import GATE_TEXTS, encode
from enginehouse.bench import Workload
from model_executors import open_executor
from model_executors.native.devices import pick_device
from model_executors.native.model.random_weights import RandomWeights
from model_executors.probes import complete
from model_executors.protocol import Decoding, Executor, Request
from model_formats.checkpoint.writer import write_stack
from model_formats.spec.draft_head import DRAFTER_FOLDER, DraftHead
from model_formats.spec.stack import StackSpec
from model_formats.spec.tensors import stack_tensors
from model_formats.tensor_files import LazyTensor
from service_core.options.build import BuildOptions, Limits
from service_core.options.load import LoadOptions
from service_core.processes.gc_tuning import relax_garbage_collection

_DRAFT_VOCABULARY = 32000
_SAMPLED, _GREEDY = {"temperature": 1.0}, {"temperature": 0.0}


class Pair:
    def __init__(self, random: StackSpec, repeats: float) -> None:
        self.model = model = replace(random, random_weights=False, tied_head=False)
        layers, self._vocabulary = model.num_layers, min(_DRAFT_VOCABULARY, model.vocab_size)
        form = DraftHead(
            kind="eagle3",
            target_hidden_size=model.hidden_size,
            target_layers=(2, layers // 2, layers - 3) if layers > 6 else tuple(range(layers)),
            draft_vocab_size=self._vocabulary,
        )
        self.head = replace(model, architecture="Eagle3Head", layers=model.layers[:1], draft_head=form)
        self._device = torch.device(pick_device().device)
        self._own_logit = math.log(self._vocabulary * repeats / (1 - repeats))

    def write_model(self, artifact: Path) -> None:
        self._write(
            artifact / "checkpoint", self.model, {"embedding.weight": self._embedding, "head.weight": self._head}
        )

    def write_head(self, artifact: Path, sign: int) -> None:
        """With a sign of -1 it prefers every token to the one that the model repeats."""
        columns = stack_tensors(self.head)["fc.weight"].shape[1]
        own = {
            "fc.weight": lambda: sign * torch.eye(self.model.hidden_size, columns),
            "head.weight": lambda: self._head()[: self._vocabulary],
            "head.target_ids": lambda: torch.arange(self._vocabulary),
        }
        self._write(artifact / DRAFTER_FOLDER, self.head, own)

    def _embedding(self) -> Tensor:
        rows = torch.randn(self.model.vocab_size, self.model.hidden_size, generator=torch.Generator().manual_seed(0))
        return rows.index_fill_(1, torch.tensor(0), 2.0)

    def _head(self) -> Tensor:
        """The embeddings' constant column keeps the model inside the drafter's vocabulary."""
        rows = self._embedding().mul_(self._own_logit / self.model.hidden_size)
        rows[self._vocabulary :, 0] = -20
        return rows

    def _write(self, folder: Path, spec: StackSpec, own: dict[str, Callable[[], Tensor]]) -> None:
        random, quiet = RandomWeights(spec, self._device), 0.1 / math.sqrt(2 * spec.num_layers)

        def read(name: str, dtype: torch.dtype) -> Tensor:
            values = own[name]() if name in own else random(name)
            return (values * quiet if name.endswith(("o_proj.weight", "down_proj.weight")) else values).to("cpu", dtype)

        infos = ((name, info.shape, getattr(torch, info.dtype)) for name, info in stack_tensors(spec).items())
        write_stack(
            folder, spec, {name: LazyTensor(shape, dtype, partial(read, name, dtype)) for name, shape, dtype in infos}
        )


@contextmanager
def loaded(artifact: Path, limits: Limits, **options: Any) -> Iterator[Executor]:
    gc.collect()
    torch.cuda.empty_cache()
    with closing(open_executor("native", artifact, limits, LoadOptions(**options))) as executor:
        yield executor


def run(executor: Executor, load: int, length: int, options: dict[str, float]) -> dict[str, float]:
    """A warm-up of one token a request leaves the tuner as ignorant as it was, so its trials are in the figures."""
    drive(executor, Workload(min(load, 128), load, length, 1, options))
    before, requests = executor.stats(), max(4, load)
    rate = drive(executor, Workload(requests, load, length, length, options))
    after = executor.stats()
    steps, tokens = after.steps - before.steps, requests * length
    return {
        "output_tokens_per_second": rate,
        "step_ms": 1000 * tokens / rate / steps,
        "tokens_per_step": tokens / steps,
        "drafted_tokens": after.drafted_tokens - before.drafted_tokens,
        "accepted_tokens": after.accepted_tokens - before.accepted_tokens,
    }


def speed(arguments: argparse.Namespace, artifact: Path) -> None:
    conversion = plan_conversion(f"random:{arguments.shape}", BuildOptions())
    conversion.write(artifact)
    pair = Pair(conversion.spec.decoder, arguments.repeats)
    pair.write_model(artifact)

    def rates(speculation: str, loads: list[int], options: dict[str, float]) -> list[dict[str, float]]:
        with loaded(artifact, conversion.limits, speculation=speculation, memory_fraction=arguments.memory) as executor:
            return [run(executor, load, arguments.length, options) for load in loads]

    for drafter, sign, options in (("constructed to agree", 1, _SAMPLED), ("always wrong", -1, _GREEDY)):
        pair.write_head(artifact, sign)
        plain = dict(zip(arguments.loads, rates("off", arguments.loads, options), strict=True))
        # Downwards for the wrong one, so that the tuner has to find it out in a large batch.
        for speculation, loads in (("always", arguments.loads[:1] * (sign > 0)), ("auto", arguments.loads[::sign])):
            for load, figures in zip(loads, rates(speculation, loads, options) if loads else [], strict=True):
                ratios = {f"{name}_over_off": figures[name] / plain[load][name] for name in list(figures)[:2]}
                report(drafter=drafter, speculation=speculation, at_once=load, **figures, **ratios)


def acceptance(arguments: argparse.Namespace, artifact: Path) -> None:
    """On the verification prompts, one at a time."""
    conversion = plan_conversion(arguments.model, BuildOptions(dtype=arguments.dtype))
    conversion.write(artifact)
    plan_drafter(arguments.drafter, arguments.model, conversion).write(artifact)
    prompts = encode(artifact, GATE_TEXTS)

    def case(executor: Executor, temperature: float) -> tuple[list[int], dict[str, float]]:
        decoding = Decoding(max_tokens=arguments.length, temperature=temperature, seed=1)
        before, started = executor.stats(), time.perf_counter()
        answers = [complete(executor, [Request(id=0, prompt=ids, decoding=decoding)])[0] for ids in prompts]
        tokens = [token for outputs in answers for output in outputs for token in output.token_ids]
        rate, after = len(tokens) / (time.perf_counter() - started), executor.stats()
        counts = {
            name: getattr(after, name) - getattr(before, name)
            for name in ("drafted_tokens", "accepted_tokens", "steps")
        }
        return tokens, {"output_tokens": len(tokens), "output_tokens_per_second": rate, **counts}

    plain: dict[float, list[int]] = {}
    for speculation in arguments.speculation:
        with loaded(artifact, conversion.limits, speculation=speculation, kv_cache_tokens=2048) as executor:
            for temperature in (0.0, 1.0):
                tokens, figures = case(executor, temperature)
                same = plain.setdefault(temperature, tokens) == tokens
                report(speculation=speculation, temperature=temperature, same_tokens=same, **figures)
        del executor


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    constructed, real = commands.add_parser("speed"), commands.add_parser("acceptance")
    constructed.set_defaults(run=speed)
    constructed.add_argument("--shape", default="llama-3.1-8b")
    constructed.add_argument("--loads", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024, 2048])
    constructed.add_argument("--length", type=int, default=128, help="of each prompt and each output")
    constructed.add_argument("--repeats", type=float, default=0.75, help="the default gives three tokens a round")
    constructed.add_argument("--memory", type=float, help="the load's memory_fraction")
    real.set_defaults(run=acceptance)
    real.add_argument("model", type=Path)
    real.add_argument("drafter", help="a folder, or mtp")
    real.add_argument("--dtype")
    real.add_argument("--length", type=int, default=64, help="of each output")
    real.add_argument("--speculation", nargs="+", default=["off", "always", "auto"])
    arguments = parser.parse_args()
    relax_garbage_collection()
    with tempfile.TemporaryDirectory() as folder:
        arguments.run(arguments, Path(folder))


if __name__ == "__main__":
    main()
