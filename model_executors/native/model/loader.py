"""Assembles a `Transformer` from a checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from model_executors.native.kernels import kernels_for, uses_llvm
from model_executors.native.model import context
from model_executors.native.model.blocks import BLOCKS
from model_executors.native.model.group import ALONE, Group
from model_executors.native.model.parameters import BlockParameters, StackParameters
from model_executors.native.model.parts import Parts
from model_executors.native.model.positions import Positions
from model_executors.native.model.shard import Shard, ShardReader
from model_executors.native.model.stack import LayerStack, Sublayer
from model_executors.native.model.transformer import Transformer
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.block import Block
from model_formats.spec.feed_forward import FeedForward
from model_formats.spec.stack import Layer
from model_formats.spec.tower import read_tower_spec


def load_transformer(
    checkpoint_folder: Path,
    device: torch.device,
    *,
    max_positions: int,
    attention_window: int | None = None,
    sink_tokens: int = 0,
    group: Group = ALONE,
    parts: Mapping[str, Parts] | None = None,
) -> Transformer:
    """With `attention_window`, a decoder token sees that many tokens, itself included, and the first `sink_tokens`."""
    spec = read_spec(checkpoint_folder)
    kernels = kernels_for(device, spec.decoder.hidden_size)
    *sources, target = (
        ShardReader(checkpoint_folder / name, Shard(stack, group), device, parts[name] if parts else None)
        for name, stack in spec.stacks.items()
    )
    tower = read_tower_spec(checkpoint_folder)
    positions = Positions(target, max_positions, attention_window, sink_tokens, tower)
    parameters = StackParameters(target, positions, kernels)
    model: Transformer
    if spec.decoder.hf_model:
        # Only now, since the library takes seconds to import.
        from model_executors.native.model.hf_modules.transformer import HfTransformer

        model = HfTransformer(parameters, max_positions)
        model.tower = tower
        return model
    encoder = _stack(StackParameters(sources[0], Positions(sources[0], max_positions), kernels)) if sources else None
    decoder = _stack(parameters).with_deepstack(tower.deepstack if tower else 0)
    head = parameters.head() if group.leads and not spec.decoder.pooler else None
    if uses_llvm(device, spec.decoder.hidden_size):
        from model_executors.native.model.replaying import ReplayingTransformer

        model = ReplayingTransformer(kernels, encoder, decoder, head, group)
    else:
        model = Transformer(kernels, encoder, decoder, head, group)
    model.tower = tower
    return model


def _stack(parameters: StackParameters) -> LayerStack:
    spec = parameters.spec
    return LayerStack(
        spec,
        parameters.reader.held("embedding.weight"),
        parameters.reader.optional_held("position_embedding.weight"),
        parameters.optional_norm("embedding_norm"),
        load_sublayers(parameters),
        parameters.optional_norm("final_norm"),
        parameters.reader.optional_held("token_type_embedding.weight"),
    )


def load_sublayers(parameters: StackParameters) -> tuple[Sublayer, ...]:
    layers = enumerate(parameters.spec.layers)
    return tuple(sublayer for index, layer in layers for sublayer in layer_sublayers(parameters, index, layer))


def layer_sublayers(parameters: StackParameters, index: int, layer: Layer) -> Iterator[Sublayer]:
    def block(spec: Block) -> context.Block:
        own = BlockParameters(parameters, index, spec)
        return parameters.reader.part(own.name, lambda: BLOCKS[type(spec)](spec, own))

    def sublayer(spec: Block) -> Sublayer:
        prefix = f"layers.{index}.{spec.name}"
        return Sublayer(
            block(spec),
            None if spec.reads_residual else parameters.norm(f"{prefix}_norm"),
            parameters.optional_norm(f"{prefix}_output_norm"),
            per_token=isinstance(spec, FeedForward),
            gain=parameters.reader.scale(f"layers.{index}.gain.weight") if spec is layer.blocks[-1] else 1.0,
        )

    if parameters.spec.parallel_residual and layer.mixer and (spec := layer.feed_forward):
        beside = block(spec)
        norm = parameters.optional_norm(f"layers.{index}.{spec.name}_norm")
        yield replace(sublayer(layer.mixer), beside=beside, beside_norm=norm)
    else:
        yield from map(sublayer, layer.blocks)
