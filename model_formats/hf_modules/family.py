"""The family of every causal model that transformers has: its spec from a survey, and its rules from the library."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from model_formats.families.hf_config import HfConfig, Mapped, Tensors
from model_formats.families.rules import Rule, Stack, transposed
from model_formats.hf_modules.refusal import Unfit, unfit_on_error
from model_formats.hf_modules.rope_keys import require_rope_read
from model_formats.hf_modules.skeleton import TOWERS, config_text, model_class, read_config
from model_formats.hf_modules.stored_names import by_expert
from model_formats.hf_modules.survey import LAYER, Survey
from model_formats.spec.base import out_of_range
from model_formats.spec.hf_modules import HfLayer, HfModel, Parameter, Projection, Style
from model_formats.spec.rope import LongRopeScaling
from model_formats.spec.stack import MAX_LAYERS, Layer, StackSpec
from model_formats.spec.weight_formats import Matrix
from service_core.errors import InvalidArgument

# A router decides by small differences, so it is never quantized. One of a list of experts sees only some tokens.
_KEPT_AS_IT_IS = re.compile(r"router|\.gate(\.|$)|experts\.\d")
_USUAL_POSITIONS = 2048


def hf_modules(config: HfConfig, tensors: Tensors, preview: bool) -> Mapped:
    model_type = config.get("model_type", str, "")
    try:
        return _mapped(config, model_type, tensors, preview)
    except Unfit as error:
        raise InvalidArgument(
            "UNKNOWN_ARCHITECTURE",
            f"The model type {model_type!r:.80} cannot be served from the modules of transformers "
            f"{transformers.__version__}: {error}.",
        ) from error


def _mapped(given: HfConfig, model_type: str, tensors: Tensors, preview: bool) -> Mapped:
    if transformers.__version__.startswith("4."):
        raise Unfit("implementation=transformers needs version 5")
    if model_type not in transformers.CONFIG_MAPPING:
        raise Unfit("the library does not know it, and a checkpoint's own code is never run")
    for section in (given, given.section("text_config")):
        if sizes := out_of_range(num_layers=(section.size("num_hidden_layers num_layers n_layers", 1), MAX_LAYERS)):
            raise Unfit(sizes[0])
    if given.get("transformers_weights", str, "model.safetensors") != "model.safetensors":
        raise Unfit("its config names another file of weights, in transformers_weights")
    text = config_text(given.values)
    with unfit_on_error("the library refuses its config"):
        config = read_config(text)
    if model_class(config)[0] is None or config.is_encoder_decoder:
        raise Unfit("it is no decoder-only language model")
    max_positions, long_rope = _context(config.get_text_config())
    stated = json.loads(text)
    require_rope_read(stated.get("text_config") or stated, config.get_text_config())
    survey = Survey(config, max_positions, tensors)
    if not preview:
        survey.require_packable()
    return _Mapping(survey, preview).mapped(text, max_positions, long_rope)


def _context(text: Any) -> tuple[int, LongRopeScaling | None]:
    values = HfConfig(text.to_dict())
    positions = getattr(text, "max_position_embeddings", None) or _USUAL_POSITIONS
    if not isinstance(positions, int) or positions < 2:
        raise Unfit(f"its config gives it {positions!r} positions")
    block = values.rope_block().values
    # There may be one block for each type of layer.
    blocks = [one for one in block.values() if isinstance(one, dict)] or [dict(block)]
    views = [values.with_values({**values.values, "rope_scaling": None, "rope_parameters": one}) for one in blocks]
    ropes = [view.rope(2, positions) for view in views]
    long_rope = next((rope.scaling for rope in ropes if isinstance(rope.scaling, LongRopeScaling)), None)
    return min(map(HfConfig.context_length, views, ropes, [positions] * len(ropes))), long_rope


class _Mapping:
    def __init__(self, survey: Survey, preview: bool) -> None:
        self._survey, self._dry, self._names = survey, survey.dry, survey.names
        self._rules: dict[str, Rule] = {}
        lists = {_layer_of(call.path).rpartition(".")[0] for call in survey.calls}
        self._layers = [path for path in self._dry.modules if path.rpartition(".")[0] in lists]
        self._linears = self._replaced_linears()
        self._styles: dict[str, Style] = {}
        self._split, self._why_unsplit, self._why_no_tables = [False] * len(survey.calls), "", ""
        if not preview:
            self._try_own_plan()
            self._why_no_tables = survey.why_no_tables()
        self._left_out = self._towers()
        # The tensors that have no place in the spec yet.
        self._rest = dict.fromkeys(path for path in self._dry.tensors if not path.startswith(self._left_out))

    def mapped(self, config: str, max_positions: int, long_rope: LongRopeScaling | None) -> Mapped:
        survey, head_bias = self._survey, f"{self._survey.head}.bias" in self._dry.tensors
        self._take("embedding.weight", f"{survey.embedding}.weight")
        for suffix in ("weight", "bias")[: 1 + head_bias]:
            self._take(f"head.{suffix}", f"{survey.head}.{suffix}")
        layers = tuple(Layer(module=self._layer(index, path)) for index, path in enumerate(self._layers))
        model = HfModel(
            config=config,
            body=survey.body,
            embedding=survey.embedding,
            head=str(survey.head),
            parameters=tuple(self._parameters("", f"{HfLayer.name}.")),
            long_rope=long_rope,
            why_unsplit=self._why_unsplit,
            why_no_tables=self._why_no_tables,
        )
        spec = StackSpec(
            architecture=type(self._dry.model).__name__,
            dtype="float32",
            vocab_size=survey.vocab_size,
            hidden_size=survey.hidden_size,
            max_positions=max_positions,
            norm="rms",
            norm_epsilon=0.0,
            final_norm=False,
            head_bias=head_bias,
            tied_head=self._rules["head.weight"].names == self._rules["embedding.weight"].names,
            hf_model=model,
            layers=layers,
        )
        unused = (self._names.rule(path).names for path in self._dry.tensors if path.startswith(self._left_out))
        towers = filter(TOWERS.search, self._names.foreign)
        ignored = (*self._names.harmless, *towers, *(name for names in unused for name in names))
        return Mapped(decoder=Stack(spec, self._rules), ignored=ignored)

    def _try_own_plan(self) -> None:
        styles = {path: style for path in self._linears if (style := self._survey.style(path))}
        try:
            self._split, self._styles = self._survey.split_calls(styles), styles
        except Unfit as error:
            # Experts hold most of the weights, and need no plan.
            self._why_unsplit = "" if self._survey.plain.routed else str(error)

    def _towers(self) -> tuple[str, ...]:
        """The prefixes of what serves only pictures or sound."""
        entered = self._survey.plain.entered
        return tuple(
            f"{path}."
            for path in self._dry.modules
            if TOWERS.search(path) and not any(f"{one}.".startswith(f"{path}.") for one in entered)
        )

    def _replaced_linears(self) -> dict[str, bool]:
        """In the order of their use, each with whether it joins the one before."""
        projected, layers = self._survey.plain.projected, set(self._layers)
        uses = Counter(one.path for one in projected)
        kept = {one.path for one in projected if one.input.shape[:-1].numel() != self._survey.tokens}
        kept |= {path for path in uses if _KEPT_AS_IT_IS.search(path) or f"{path}.weight" in self._dry.float32}
        chosen = [one for one in projected if _layer_of(one.path) in layers and one.path not in kept]
        joins = {
            second.path: second.input is first.input
            and second.version == first.version
            and uses[first.path] == uses[second.path] == 1
            and _layer_of(first.path) == _layer_of(second.path)
            and self._survey.style(first.path) == self._survey.style(second.path)
            and not str(self._survey.style(first.path)).startswith("rowwise")
            for first, second in pairwise(chosen)
        }
        return {one.path: joins.get(one.path, False) for one in chosen}

    def _layer(self, index: int, path: str) -> HfLayer:
        within, prefix, survey = f"{path}.", f"layers.{index}.{HfLayer.name}.", self._survey
        calls = zip(survey.calls, self._split, strict=True)
        routed = {name: pairs for name, pairs in survey.plain.routed.items() if name.startswith(within)}
        return HfLayer(
            path=path,
            calls=tuple(
                replace(call, path=call.path.removeprefix(within), split=split)
                for call, split in calls
                if call.path.startswith(within)
            ),
            projections=(
                *(self._linear(name, within, prefix) for name in self._linears if name.startswith(within)),
                *(projection for name in routed for projection in self._experts(name, within, prefix)),
            ),
            parameters=tuple(self._parameters(within, prefix)),
            top_k=max(routed.values(), default=survey.tokens) // survey.tokens,
            adaptable_experts=self._adaptable(index, path, list(routed)).removeprefix(within),
        )

    def _adaptable(self, index: int, layer: str, routed: list[str]) -> str:
        """An adapter's tensors say neither which way they lie nor where a gate's rows are, so both must be as usual."""
        if len(routed) != 1 or not layer.endswith(f"layers.{index}"):
            return ""
        module = self._dry.modules[routed[0]]
        usual = not getattr(module, "is_transposed", True) and getattr(module, "is_concatenated", True)
        return routed[0] if usual else ""

    def _linear(self, path: str, within: str, prefix: str) -> Projection:
        name, bias = path.removeprefix(within), f"{path}.bias" in self._dry.tensors
        upright = isinstance(self._dry.modules[path], torch.nn.Linear)
        for suffix in ("weight", "bias")[: 1 + bias]:
            self._take(f"{prefix}{name}.{suffix}", f"{path}.{suffix}", None if upright else transposed)
        outputs, inputs = self._dry.linears[path]
        return Projection(
            path=name,
            outputs=outputs,
            inputs=inputs,
            matrix=Matrix(bias=bias),
            style=self._styles.get(path),
            joined=self._linears[path],
        )

    def _experts(self, path: str, within: str, prefix: str) -> Iterator[Projection]:
        """Ranks take a part of every expert's width, whatever the plan says: to the model it is all one."""
        name, rules = path.removeprefix(within), self._dry.experts[path].rules
        for key, rule in rules.items():
            source = f"{path}.{rule.names[0]}"
            self._take(target := f"{prefix}{name}.{key}", source, rule.transform)
            matrix, _, kind = key.partition(".")
            if kind == "weight":
                self._rules[target] = self._names.apart(path, key) or by_expert(self._rules[target])
                experts, outputs, inputs = rule.transform(self._dry.tensors[source]).shape
                yield Projection(
                    path=f"{name}.{matrix}",
                    outputs=outputs,
                    inputs=inputs,
                    experts=experts,
                    matrix=Matrix(bias=f"{matrix}.bias" in rules),
                    style="rowwise" if matrix == "down_proj" else "colwise",
                    joined=matrix == "up_proj" and "gate_proj.weight" in rules,
                )

    def _parameters(self, within: str, prefix: str) -> Iterator[Parameter]:
        for path in [path for path in self._rest if path.startswith(within)]:
            if not self._dry.tensors[path].is_floating_point():
                raise Unfit(f"{path} holds integers, which would be rounded to the model's type")
            shape, float32 = tuple(self._dry.tensors[path].shape), path in self._dry.float32
            parameter = Parameter(path=path.removeprefix(within), shape=shape, float32=float32)
            self._take(prefix + parameter.name, path, None if shape else lambda tensor: tensor.reshape(1))
            yield parameter

    def _take(self, name: str, path: str, then: Callable[[Tensor], Tensor] | None = None) -> None:
        rule = self._names.rule(path)
        self._rules[name] = rule if then is None else Rule(rule.names, lambda *parts: then(rule.transform(*parts)))
        self._rest.pop(path, None)


def _layer_of(path: str) -> str:
    return match[1] if (match := LAYER.match(path)) else ""
