"""The library's model as the runner's `Transformer`. Its tensors go from the files to the device one at a time."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.kernels.batch import Batch
from model_executors.native.model.hf_modules.attention import ATTENTION, PagedAttention
from model_executors.native.model.hf_modules.experts import GroupedExperts
from model_executors.native.model.hf_modules.host_reads import HostReads, synchronizations
from model_executors.native.model.hf_modules.linear import Head, Member, Product
from model_executors.native.model.hf_modules.operator import forward_pass
from model_executors.native.model.parameters import BlockParameters, StackParameters
from model_executors.native.model.shard import ShardReader
from model_executors.native.model.stack import LayerStack
from model_executors.native.model.transformer import Transformer
from model_formats.hf_modules.experts import experts_form
from model_formats.hf_modules.skeleton import TOWERS, Halves, float32_paths, make_skeleton, put, read_config
from model_formats.spec.hf_modules import HfLayer, HfModel, Parameter
from service_core.errors import FailedPrecondition

# A layer that the compiler cannot take runs as it is written. Each kind of layer is compiled for up to three shapes.
_COMPILER = {"suppress_errors": True, "recompile_limit": 32}


class HfTransformer(Transformer):
    def __init__(self, stack: StackParameters, max_positions: int) -> None:
        spec, reader, group = stack.spec, stack.reader, stack.reader.shard.group
        embedding = reader.held("embedding.weight")
        super().__init__(stack.kernels, None, LayerStack(spec, embedding, None, None, (), None), None, group)
        self._attentions: list[PagedAttention] = []
        try:
            self._assemble(stack, embedding, max_positions)
            self.why_no_graphs = self._try_a_step()
        except (AttributeError, ImportError, IndexError, KeyError, TypeError, ValueError) as error:
            raise FailedPrecondition(
                "IMPLEMENTATION_MISMATCH",
                f"The modules of transformers {transformers.__version__} are not those that the artifact was built "
                f"for ({type(error).__name__}: {error}). Install the builder's version, or build it again.",
            ) from error

    def decode(self, batch: Batch, cache: KvCache) -> Tensor:
        tokens = batch.token_ids.long()
        if batch.virtual is not None and len(batch.virtual):
            virtual = batch.virtual.index_select(0, (tokens - self.vocab_size).clamp_(min=0))
            embedded = self._embed(tokens.clamp(max=self.vocab_size - 1))
            tokens = torch.where((tokens >= self.vocab_size)[:, None], virtual.to(embedded.dtype), embedded)
        with forward_pass(self._context(batch, cache)) as done, torch._dynamo.config.patch(_COMPILER):
            hidden = self._halves.hidden(tokens, batch.positions.long())
        if any(done.calls.get(attention.number) != len(attention.calls) for attention in self._attentions):
            raise ValueError("a layer did not attend as often as it did in the build")
        return hidden.to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._halves.logits(hidden)

    def prepare_for_graphs(self, backend: str = "inductor") -> None:
        """Compiling joins a layer's norms, rotations and activations into a few kernels."""
        # The compiler may reorder calls, and a module's calls are told apart by their order.
        if all(len(attention.calls) == 1 for attention in self._attentions):
            options: Any = {"compile_threads": 1} if backend == "inductor" else None
            for layer in self._layers:
                layer.forward = torch.compile(layer.forward, backend=backend, options=options)

    def _assemble(self, stack: StackParameters, embedding: Tensor, max_positions: int) -> None:
        spec, reader = stack.spec, stack.reader
        assert spec.hf_model
        model = make_skeleton(read_config(spec.hf_model.config), self.dtype, ATTENTION, max_positions)
        float32 = float32_paths(model, self.dtype)

        def fill(within: str, prefix: str, parameters: Iterable[Parameter]) -> None:
            for parameter in parameters:
                path = within + parameter.path
                if model.get_parameter_or_buffer(path).shape != parameter.shape:
                    raise ValueError(f"{path} has another shape")
                name, dtype = prefix + parameter.name, torch.float32 if path in float32 else self.dtype
                put(model, path, reader.part(name, partial(_cast, reader, name, dtype)).view(parameter.shape))

        for path, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            put(model, path, buffer.to(self.device))
        put(model, f"{spec.hf_model.embedding}.weight", embedding)
        fill("", f"{HfLayer.name}.", spec.hf_model.parameters)
        self._layers = []
        for index, layer in enumerate(spec.blocks(HfLayer)):
            parameters = BlockParameters(stack, index, layer)
            fill(f"{layer.path}.", f"{parameters.name}.", layer.parameters)
            self._layers.append(module := model.get_submodule(layer.path))
            self._insert(module, layer, parameters)
        if self.group.leads:
            model.set_submodule(spec.hf_model.head, Head(stack.kernels, stack.head(), self.device), strict=True)
        unfilled = (path for path, tensor in model.state_dict().items() if tensor.is_meta)
        if new := next((path for path in unfilled if not _is_unused(path, spec.hf_model)), None):
            raise ValueError(f"the artifact has no {new}")
        self._embed = model.get_submodule(spec.hf_model.embedding)
        self._halves = Halves(model, spec.hf_model.body)

    def _insert(self, module: Any, layer: HfLayer, parameters: BlockParameters) -> None:
        for path in dict.fromkeys(call.path for call in layer.calls):
            module.get_submodule(path).paged_attention = attention = PagedAttention(layer, path, parameters)
            self._attentions.append(attention)
            self.cache_needs |= attention.cache_needs
        for projections in layer.products.values():
            if not projections[0].experts:
                product = Product(projections, parameters)
                for index, projection in enumerate(projections):
                    module.set_submodule(projection.path, Member(product, index, self.device), strict=True)
        for path in dict.fromkeys(one.path.rpartition(".")[0] for one in layer.projections if one.experts):
            if (form := experts_form(module.get_submodule(path))) is None:
                raise ValueError(f"{layer.path}.{path} is no module of experts")
            own = [one for one in layer.projections if one.path.startswith(f"{path}.")]
            module.set_submodule(path, GroupedExperts(form, own, parameters), strict=True)

    @torch.inference_mode()
    def _try_a_step(self) -> str:
        """Two steps of two tokens. The first fills what is computed once, and the second is watched."""
        cache = self.reserved_cache(1, 2)
        ids, positions, rows, lens = torch.tensor([[0, 0], [0, 1], [1, 1], [1, 2]], dtype=torch.int32).to(self.device)
        batch = Batch(ids, positions, rows, cache.source_lens, lens, rows.new_empty(0, 2))
        self.decode(batch, cache)
        context, tokens, places = self._context(batch, cache), ids.long(), positions.long()
        reads = HostReads()
        with forward_pass(context), reads, synchronizations(self.device) as waits:
            self._halves.hidden(tokens, places)
        if waits and not reads.found:
            return f"its code waits for the GPU in every step ({Path(waits[0].filename).name}:{waits[0].lineno})"
        return reads.found


def _cast(reader: ShardReader, name: str, dtype: torch.dtype) -> Tensor:
    return reader.tensor(name).to(dtype)


def _is_unused(path: str, model: HfModel) -> bool:
    """Only the leading rank has the head."""
    return path.startswith(f"{model.head}.") or bool(TOWERS.search(path))
