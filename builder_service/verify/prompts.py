"""The prompts on which an artifact is run."""

from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import transformers

from builder_service.verify.samples import LongPrompts, longest_prompt
from model_formats.spec.stack import ModelSpec
from service_core.options.build import Limits

# Of mixed lengths and kinds. The longest spans several cache pages, and none is among the calibration texts.
GATE_TEXTS = (
    "The capital of France is",
    "translate English to German: The ferry leaves at 7:45, so we should buy our tickets tonight.",
    "def mean(values):\n    # Return the average of a list of numbers.\n    return sum(values) / len(values)\n",
    "When the lighthouse keeper retired, the village argued for a year about what to do with the building. Some "
    "wanted a museum, others a small hotel, and the school asked for a room in which children could watch the "
    "seabirds. In the end the council agreed to all three, and the work was finished two summers later.",
)

# The most tokens of a gate text.
SHORT_PROMPT = 80
# The longest window that verification keeps. It holds a short prompt with its output.
LONGEST_WINDOW = 112
# Also more than a step of the executor, and than a tile of its attention kernel.
_LONG_PROMPT = 2 * LONGEST_WINDOW
# Where the second long prompt parts from the first.
_OWN_TOKENS = 20


def load_tokenizer(folder: Path) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


def encode(folder: Path, texts: Sequence[str]) -> list[list[int]]:
    """With the tokenizer of the artifact in `folder`; a translation model may have one for its source."""
    source = folder / "tokenizer" / "source"
    tokenizer = load_tokenizer(source if source.is_dir() else source.parent)
    return [tokenizer.encode(text) for text in texts]


def gate_prompts(folder: Path, spec: ModelSpec, limits: Limits, new_tokens: int) -> list[list[int]]:
    """Cut to the limits, and kept inside the model's vocabulary, which a tokenizer's can exceed."""
    vocab_size = (spec.encoder or spec.decoder).vocab_size
    length = min(longest_prompt(spec, limits, new_tokens), SHORT_PROMPT)
    return [[token % vocab_size for token in ids[:length] or [0]] for ids in encode(folder, GATE_TEXTS)]


def long_prompts(short: Sequence[list[int]], spec: ModelSpec, limits: Limits, new_tokens: int) -> LongPrompts | None:
    """The gate texts over and over, so that far tokens matter. None where the limits allow only short prompts."""
    length = min(longest_prompt(spec, limits, new_tokens), _LONG_PROMPT)
    if length <= SHORT_PROMPT or spec.mel_bins:
        return None
    first = list(islice(cycle(chain(*short)), length))
    # An encoder's output is reused only for the very same source.
    return LongPrompts(first, first if spec.decoder.cross_attention else first[:-_OWN_TOKENS] + first[:_OWN_TOKENS])
