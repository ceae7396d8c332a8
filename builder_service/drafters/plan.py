"""Plans a drafter's conversion beside its model's, and refuses one that does not fit."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from builder_service.convert import Conversion, plan_conversion
from builder_service.drafters import eagle3
from builder_service.drafters.mtp import read_mtp
from builder_service.sources import is_hugging_face
from builder_service.sources.hf.weights import open_model_weights
from model_formats.checkpoint.writer import write_stack
from model_formats.conversion.binding import Binder
from model_formats.families.hf_config import HfConfig, Tensors
from model_formats.families.rules import Stack
from model_formats.spec.draft_head import DRAFTER_FOLDER
from model_formats.spec.recurrent import Recurrent
from model_formats.spec.stack import StackSpec
from model_formats.tensor_files import LazyTensor
from service_core.errors import InvalidArgument, NotFound, refuse_all
from service_core.options.build import OWN_MTP, BuildOptions
from service_core.textfiles import read_json


@dataclass(frozen=True)
class DrafterConversion:
    spec: StackSpec
    tensors: Mapping[str, LazyTensor]

    def write(self, artifact: Path) -> None:
        write_stack(artifact / DRAFTER_FOLDER, self.spec, self.tensors)


def plan_drafter(drafter: str, source: Path | str, model: Conversion) -> DrafterConversion:
    """`drafter` is a local path or `OWN_MTP`. It gets the model's dtype, and none of its quantization or sharding."""
    target = model.spec.decoder
    _refuse(["only decoder-only models that generate take one"] if target.cross_attention or target.pooler else [])
    try:
        if drafter == OWN_MTP:
            return _mtp(source, model)
        folder = Path(drafter)
        if folder.is_dir() and is_hugging_face([path.name for path in folder.iterdir()]):
            config, tensors = HfConfig(read_json(folder / "config.json")), open_model_weights(folder)[0]
            if eagle3.is_head(config, tensors):
                _require_states(target)
                return _head(*eagle3.read_eagle3(config, tensors, target), eagle3.IGNORED, config, target)
        return _small_model(plan_conversion(folder, BuildOptions(dtype=target.dtype, implementation="tuned")), model)
    except (InvalidArgument, NotFound) as error:
        if error.reason == "DRAFTER_MISMATCH":
            raise
        raise type(error)(error.reason, f"drafter: {error.message}") from error


def _mtp(source: Path | str, model: Conversion) -> DrafterConversion:
    target = model.spec.decoder
    _require_states(target)
    _refuse([] if model.format == "hf" else ["only Hugging Face sources have MTP layers"])
    config = HfConfig(read_json(Path(source) / "config.json"))
    found = read_mtp(Path(source), config, target)
    _refuse(config.complaints)
    assert found
    mapped, tensors = found
    return _head(mapped.decoder, tensors, mapped.ignored, config, target)


def _head(
    stack: Stack, tensors: Tensors, ignored: Sequence[str], config: HfConfig, target: StackSpec
) -> DrafterConversion:
    stack = stack.with_spec(dtype=target.dtype)
    _refuse([*config.complaints, *(stack.spec.size_complaints() or stack.spec.complaints())])
    binder = Binder(tensors)
    bound = binder.bind(stack)
    _refuse([complaint for complaints in binder.complaints(ignored).values() for complaint in complaints])
    return DrafterConversion(stack.spec, bound)


def _small_model(small: Conversion, model: Conversion) -> DrafterConversion:
    spec = small.spec.decoder
    _refuse(["it is no decoder-only model that generates"] if spec.cross_attention or spec.pooler else [])
    ours, theirs = _vocabulary(small), _vocabulary(model)
    # Added tokens may differ, as between a base model and one that chats. That only costs a few drafts.
    differing = sum(ours.get(token) != theirs.get(token) for token in ours.keys() | theirs.keys())
    found = {
        f"its vocabulary is not the model's: {differing} tokens have other ids or are missing": differing,
        f"it has recurrent layers, whose state cannot take drafts back (try drafter={OWN_MTP})": spec.blocks(Recurrent),
    }
    _refuse([complaint for complaint, applies in found.items() if applies])
    return DrafterConversion(spec, small.tensors[""])


def _vocabulary(conversion: Conversion) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        conversion.source.write_tokenizer(Path(folder))
        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    added = tokenizer.get_added_tokens_decoder()
    return {token: index for token, index in tokenizer.get_vocab(False).items() if index not in added}


def _require_states(target: StackSpec) -> None:
    if target.hf_model:
        _refuse(["a head reads the states of implementation=tuned; transformers' modules take only a small model"])


def _refuse(complaints: Sequence[str]) -> None:
    refuse_all("DRAFTER_MISMATCH", "The drafter does not fit this model", list(dict.fromkeys(complaints)))
