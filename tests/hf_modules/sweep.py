"""Builds a tiny model of every causal type that transformers has, and compares the executor with the library.

    python -m tests.hf_modules.sweep [--implementation transformers] [TYPE ...]

It fails if any type is wrong. A type is right, by either implementation, or refused, or cannot be shrunk.
"""

import argparse
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from builder_service.convert import plan_conversion
from model_executors import open_executor
from model_executors.probes import run_probes
from model_executors.protocol import Decoding
from model_formats.families.hf_config import HfConfig
from model_formats.families.registry import map_model
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store.load_sample import Probe
from tests.hf_modules.shrinking import CAUSAL_TYPES, write_tiny
from tests.support.tiny_models import VOCAB_SIZE

# They run together in steps of 56 tokens, so chunks of prompts lie beside decoded tokens, and cross every threshold.
PROMPT_LENGTHS = (5, 37, 110)
LOAD = {"device": "cpu", "max_num_tokens": 56, "kv_cache_tokens": 1024, "max_batch_size": 4}
# In units of the logits' spread.
TOLERANCE = 1e-3


class Outcome(NamedTuple):
    # "tuned", "transformers", "refused", "not shrinkable" or "wrong".
    verdict: str
    detail: str = ""


def prompts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, VOCAB_SIZE, (length,), generator=generator).tolist() for length in PROMPT_LENGTHS]


@torch.no_grad()
def error_against(model, executor):
    """The largest error of any logit: of the prompts, of decoded tokens, and after a reused prefix."""
    together, decoding = prompts(), Decoding(max_tokens=4, generation_logits=True, context_logits=True)
    answers = run_probes(executor, [(Probe(prompt=prompt), decoding) for prompt in together], None)
    again = together[-1][:-10] + together[0]
    answers += run_probes(executor, [(Probe(prompt=again), Decoding(max_tokens=2, generation_logits=True))], None)
    errors = []
    for prompt, answer in zip([*together, again], answers, strict=True):
        ids = torch.tensor([prompt + answer.generated[:-1]])
        expected = model(input_ids=ids, use_cache=False).logits[0, -len(answer.logits) :]
        errors.append((torch.from_numpy(answer.logits) - expected).abs().max() / expected.std())
    return torch.stack(errors).max().item()


def judge(model_type, folder, implementation="auto", **changes):
    try:
        model = write_tiny(model_type, folder / "source", **changes)
        with torch.no_grad():
            model(input_ids=torch.tensor(prompts()[-1:]), use_cache=False)
    except Exception as error:
        return _without_a_model(model_type, implementation, error)
    try:
        conversion = plan_conversion(folder / "source", BuildOptions(implementation=implementation, verify=False))
    except InvalidArgument as refusal:
        return Outcome("refused", _reason(refusal))
    conversion.write(folder / "artifact")
    options = LoadOptions(**LOAD, cuda_graphs=True)
    with closing(open_executor("native", folder / "artifact", conversion.limits, options)) as executor:
        error, graphs = error_against(model, executor), executor.capabilities.unapplied_options["cuda_graphs"]
    if not error <= TOLERANCE:
        return Outcome("wrong", f"logits differ by {error:.2g} of their spread")
    route = "transformers" if conversion.spec.decoder.hf_model else "tuned"
    return Outcome(route, "" if "CPU" in graphs else f"no graphs, since {graphs}")


def _without_a_model(model_type, implementation, error):
    """Its full-size config may be refused all the same."""
    unshrunk = Outcome("not shrinkable", " ".join(f"{type(error).__name__}: {error}".split())[:200])
    try:
        values = transformers.CONFIG_MAPPING[model_type]().to_dict()
    except Exception:
        return unshrunk
    try:
        map_model(HfConfig(values), {}, implementation)
    except InvalidArgument as refusal:
        return Outcome("refused", f"{_reason(refusal)} [at full size; {unshrunk.detail}]")
    return unshrunk


def _reason(refusal):
    return " ".join(refusal.message.split(": ", 1)[-1].split())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=CAUSAL_TYPES)
    parser.add_argument("--implementation", choices=("auto", "tuned", "transformers"), default="auto")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    types = defaultdict(list)
    for model_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = judge(model_type, Path(folder), arguments.implementation)
            except Exception as error:
                outcome = Outcome("wrong", f"it fails without a refusal: {error!r:.300}")
        types[outcome.verdict].append(model_type)
        print(f"{model_type:28} {outcome.verdict:15} {outcome.detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}:")
    for verdict, names in sorted(types.items()):
        print(f"| {verdict} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |")
    return bool(types.get("wrong"))


if __name__ == "__main__":
    sys.exit(main())
