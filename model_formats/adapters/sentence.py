"""sentence-transformers saves its modules and settings beside an adapter, and may have trained or changed them.

An adapter changes only the model's matrices, so the rest must be what the model has.
"""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer

from model_formats.adapters.fit import some
from model_formats.families.hf_config import HfConfig
from model_formats.sentence.files import MODULES_FILE
from model_formats.sentence.modules import read_modules
from model_formats.spec.pooler import Pooler
from model_formats.tensor_files import LazyTensor
from model_formats.text.framing import Framing
from service_core.errors import InvalidArgument
from service_core.textfiles import read_text

_ADVICE = "Merge the adapter in sentence-transformers, save the whole model, and build that."


def require_same_modules(adapter: Path, pooler: Pooler, framing: Framing, tensors: Mapping[str, LazyTensor]) -> None:
    """The other arguments are the model's. Without its tensors, a module that has weights counts as trained."""
    # Where the adapter names no activation, the model's holds.
    activation = "torch.nn.Sigmoid" if pooler.sigmoid_scores else "torch.nn.Identity"
    config = HfConfig({"sbert_ce_default_activation_function": activation})
    own = read_modules(adapter, config, pooler if pooler.labels else replace(pooler, layers=()))
    if not own.given:
        return
    differs = {
        "pooling": (own.pooler.modes, own.framing.pools_prompt) != (pooler.modes, framing.pools_prompt),
        "modules after pooling": own.pooler.layers != pooler.layers,
        "activation_fn": own.pooler.sigmoid_scores != pooler.sigmoid_scores,
        "truncate_dim": own.pooler.dimensions != pooler.dimensions,
        "do_lower_case": own.framing.lower_case != framing.lower_case,
        "chat template's use": own.framing.as_chat != framing.as_chat and not framing.only_pairs,
        "prompts": own.framing.default_prompt != framing.default_prompt
        or any(framing.prompts.get(name, text) != text for name, text in own.framing.prompts.items()),
    }
    if names := config.complaints or [name for name, different in differs.items() if different]:
        problem = f"The adapter's sentence-transformers files are not the model's: {', '.join(names)}."
        raise InvalidArgument("ADAPTER_DOES_NOT_FIT", f"{problem} {_ADVICE}")
    weights = own.pooler_tensors().items()
    if trained := [name for name, tensor in weights if not (name in tensors and tensor.is_copy_of(tensors[name]))]:
        folders = sorted({own.rules[name.rpartition(".")[0]].partition("/")[0] for name in trained})
        raise InvalidArgument("UNUSED_TENSOR", f"The adapter has weights of its own in {some(folders)}. {_ADVICE}")


def require_same_special_tokens(adapter: Path, framing: Framing) -> None:
    """For an adapter that is served, and so reads through the model's tokenizer."""
    if not ((file := adapter / "tokenizer.json").exists() and (adapter / MODULES_FILE).exists()):
        return
    try:
        tokenizer = Tokenizer.from_str(read_text(file))
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidArgument("FILE_MALFORMED", f"The adapter's {file.name} cannot be read: {error}") from None
    tokenizer.no_padding()
    if tokenizer.encode("").ids != [*framing.single[0], *framing.single[1]]:
        raise InvalidArgument(
            "ADAPTER_DOES_NOT_FIT",
            "The adapter's tokenizer puts other special tokens around a text than the model's. Build the model with "
            "that tokenizer, or with merge_lora.",
        )
