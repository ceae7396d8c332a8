"""Reads `modules.json`, each module's folder, and the model's own settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from model_formats.families.hf_config import HfConfig
from model_formats.sentence.files import (
    MODULE_SETTINGS,
    MODULE_WEIGHTS,
    MODULES_FILE,
    SENTENCE_SETTINGS,
    wanted_module_files,
)
from model_formats.spec.pooler import Dense, HeadActivation, LayerNorm, Mode, Normalize, Pooler, PoolerLayer
from model_formats.tensor_files import LazyTensor, open_tensors
from model_formats.text.framing import Framing
from service_core.errors import InvalidArgument, NotFound
from service_core.textfiles import read_json, read_text

# The flags of earlier releases, in the order in which their results are joined.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, HeadActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
# Settings of the Transformer module that would change its input or its model.
_UNSUPPORTED = ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
_ARGUMENTS = (
    *("processing_kwargs", "processor_kwargs", "tokenizer_args"),
    *("model_kwargs", "model_args", "config_kwargs", "config_args"),
)
_TORCH_NORM_EPSILON = 1e-5
_Modes = Annotated[tuple[Mode, ...], Meta(min_length=1, max_length=len(_MODE_FLAGS))]


class _Entry(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Releases keep the classes in different packages. Another library's class keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@dataclass
class Modules:
    pooler: Pooler
    framing: Framing = field(default_factory=Framing)
    # Whether the folder has the files at all.
    given: bool = False
    rules: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, LazyTensor] = field(default_factory=dict)

    def pooler_tensors(self) -> dict[str, LazyTensor]:
        """Under the names that an artifact gives them."""
        names = {f"{own}.{part}": f"{given}.{part}" for own, given in self.rules.items() for part in ("weight", "bias")}
        return {own: self.tensors[given] for own, given in names.items() if given in self.tensors}


def lists_pooling(folder: Path) -> bool:
    """A reranker that scores by the logits of "yes" and "no" has its language head, and generates."""
    entries = _entries(folder)
    return bool(entries) and all(entry.kind != "LogitScore" for entry in entries)


def read_modules(folder: Path, config: HfConfig, pooler: Pooler) -> Modules:
    """`pooler` is what `config.json` alone gives. What is not supported joins the config's complaints."""
    entries = _entries(folder)
    modules = Modules(pooler, given=bool(entries))
    settings = _settings(folder, [SENTENCE_SETTINGS] * modules.given, config)
    if pooler.task == "rerank":
        modules.pooler = replace(pooler, sigmoid_scores=_has_sigmoid(config, settings))
    if not entries:
        return modules
    kinds = [entry.kind for entry in entries]
    if kinds[0] != "Transformer" or entries[0].path or (kinds[1:] if pooler.labels else kinds[1:2] != ["Pooling"]):
        expected = "a Transformer alone" if pooler.labels else "a Transformer and then Pooling"
        config.complaints.append(f"{MODULES_FILE} lists {', '.join(kinds)[:200]}, and this model needs {expected}")
        return modules
    _read_inputs(modules, _settings(folder, MODULE_SETTINGS, config), settings)
    for index, entry in enumerate(entries[1:]):
        name = f"{entry.path}/config.json"
        if not wanted_module_files([name]):
            config.complaints.append(f"{MODULES_FILE} has the path {entry.path[:80]!r}, and not one like 1_Pooling")
        elif index == 0:
            _read_pooling(modules, _settings(folder, [name], config, required=True))
        elif entry.kind != "Dropout":
            _read_layer(modules, entry, folder, _settings(folder, [name], config, entry.kind == "Dense"))
    return modules


def _entries(folder: Path) -> list[_Entry]:
    if not (folder / MODULES_FILE).exists():
        return []
    try:
        return msgspec.json.decode(read_text(folder / MODULES_FILE), type=list[_Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument("FILE_MALFORMED", f"{MODULES_FILE} is no list of modules: {error}") from None


def _settings(folder: Path, names: Sequence[str], config: HfConfig, required: bool = False) -> HfConfig:
    """The first of these files that exists."""
    for name in names:
        if required or (folder / name).exists():
            return HfConfig(read_json(folder / name), config.complaints, name)
    return config.with_values({})


def _has_sigmoid(config: HfConfig, settings: HfConfig) -> bool:
    name = config.get("sbert_ce_default_activation_function", str, "torch.nn.Sigmoid")
    name = settings.get("activation_fn", str, config.section("sentence_transformers").get("activation_fn", str, name))
    if (activation := _activation(name, config)) not in (None, "sigmoid"):
        config.complaints.append(f"a reranker's scores cannot go through {name}")
    return activation == "sigmoid"


def _activation(name: str, config: HfConfig) -> HeadActivation | None:
    if not name.startswith("torch.") or (short := name.rpartition(".")[2]) not in _ACTIVATIONS:
        config.complaints.append(f"the activation {name[:80]!r} is not one of torch's {', '.join(_ACTIVATIONS)}")
        return None
    return _ACTIVATIONS[short]


def _read_inputs(modules: Modules, module: HfConfig, settings: HfConfig) -> None:
    unsupported = [key for key in _UNSUPPORTED if module.values.get(key)]
    unsupported += [key for key in _ARGUMENTS if module.section(key).values.keys() - {"trust_remote_code"}]
    if module.get("transformer_task", str, "") not in ("", "feature-extraction", "sequence-classification"):
        unsupported.append("transformer_task")
    if module.get("module_output_name", str, "") not in ("", "token_embeddings", "scores"):
        unsupported.append("module_output_name")
    ways = module.section("modality_config")
    if ways.section("text").get("method_output_name", str, "") not in ("", "last_hidden_state", "logits"):
        unsupported.append("modality_config")
    if ways.section("message").get("format", str, "flat") != "flat":
        unsupported.append("a format of messages other than flat")
    if "message" in ways.values and module.flag("do_lower_case", False):
        unsupported.append("do_lower_case for texts that are read as chats")
    module.complaints += [f"the Transformer module sets {key}, which is not supported" for key in unsupported]
    named: dict[str, str | None] = settings.get("prompts", dict[str, str | None], {})
    prompts = {name: text or "" for name, text in named.items()}
    if (default := settings.get("default_prompt_name", str, "")) and default not in prompts:
        module.complaints.append(f"{SENTENCE_SETTINGS} has no prompt of its default name, {default[:80]!r}")
    modules.framing = Framing(
        lower_case=module.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        as_chat="message" in ways.values,
    )
    modules.pooler = replace(
        modules.pooler,
        usual_length=module.size("max_seq_length", 0) or None,
        dimensions=settings.size("truncate_dim", 0) or None,
    )


def _read_pooling(modules: Modules, settings: HfConfig) -> None:
    flagged = tuple(mode for key, mode in _MODE_FLAGS.items() if settings.flag(key, False))
    modes: Mode | tuple[Mode, ...] = settings.get("pooling_mode", Mode | _Modes, flagged or "mean")
    modules.pooler = replace(modules.pooler, modes=(modes,) if isinstance(modes, str) else modes)
    modules.framing = replace(modules.framing, pools_prompt=settings.flag("include_prompt", True))


def _read_layer(modules: Modules, entry: _Entry, folder: Path, settings: HfConfig) -> None:
    others = [key for key in ("module_input_name", "module_output_name") if settings.values.get(key)]
    unsupported = [key for key in others if settings.values[key] != "sentence_embedding"]
    unsupported += ["use_residual"] * settings.flag("use_residual", False)
    settings.complaints += [f"{entry.path} sets {key}, which is not supported" for key in unsupported]
    layer: PoolerLayer
    if entry.kind == "Normalize":
        layer, source = Normalize(), ""
    elif entry.kind == "LayerNorm":
        layer, source = LayerNorm(epsilon=_TORCH_NORM_EPSILON), "norm"
    elif entry.kind == "Dense":
        activation = _activation(settings.get("activation_function", str, "torch.nn.Tanh"), settings)
        size, bias = settings.size("out_features"), settings.flag("bias", True)
        layer, source = Dense(size=size, bias=bias, activation=activation), "linear"
    else:
        supported = "Dense, LayerNorm, Normalize and Dropout"
        settings.complaints.append(f"{MODULES_FILE} lists {entry.kind[:80]}; after Pooling, {supported} are supported")
        return
    if source:
        if not (files := [file for name in MODULE_WEIGHTS if (file := folder / entry.path / name).exists()]):
            raise NotFound("WEIGHTS_NOT_FOUND", f"{entry.path} has no weights. Expected {' or '.join(MODULE_WEIGHTS)}.")
        weights = open_tensors(files[0])
        modules.tensors |= {f"{entry.path}/{name}": tensor for name, tensor in weights.items()}
        modules.rules[f"pooler.{len(modules.pooler.layers)}"] = f"{entry.path}/{source}"
    modules.pooler = replace(modules.pooler, layers=(*modules.pooler.layers, layer))
