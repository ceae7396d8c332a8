"""LoRA adapters in the layout of TensorRT-LLM's executor, and the size of its caches for them."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from model_formats.adapters.lora import Lora, LoraModule
from model_formats.adapters.modules import ModuleKey
from model_formats.trtllm.engine_config import EngineConfig
from service_core.errors import refuse_all
from service_core.options.build import Limits
from service_core.options.load import LoadOptions

MODULE_IDS = {
    "attn_q": 1,
    "attn_k": 2,
    "attn_v": 3,
    "attn_dense": 4,
    "mlp_h_to_4h": 5,
    "mlp_4h_to_h": 6,
    "mlp_gate": 7,
}
_DEVICE_ADAPTERS = 8
_HOST_BYTES = 4 << 30
_PAGE_RANK = 8


class CacheSizes(NamedTuple):
    # Adapters of the highest rank on every module.
    device: int
    host: int
    # What one of them takes, in modules of rank 1.
    units: int
    page_rank: int
    adapter_bytes: int


def cache_sizes(engine: EngineConfig, limits: Limits, options: LoadOptions) -> CacheSizes:
    model, lora = engine.model, engine.build.lora_config
    page_rank = min(lora.max_lora_rank, _PAGE_RANK)
    # An adapter takes whole pages, so each gets one to spare.
    units = (lora.max_lora_rank + page_rank) * model.num_hidden_layers * len(lora.lora_target_modules or ())
    widest = model.hidden_size + (model.intermediate_size or 4 * model.hidden_size)
    adapter_bytes = units * widest * model.itemsize
    device = options.lora_slots or min(_DEVICE_ADAPTERS, limits.max_batch_size)
    host_bytes = options.lora_host_bytes or min(_HOST_BYTES, 2 * limits.max_batch_size * adapter_bytes)
    host = host_bytes // max(adapter_bytes, 1)
    return CacheSizes(device, max(device, host), units, page_rank, adapter_bytes)


def content_id(digest: str) -> int:
    """The library keeps what it first saw under an id, so an id must follow the content. It is never 0."""
    return int.from_bytes(hashlib.sha256(digest.encode()).digest()[:8], "big") >> 1 | 1


def check_lora(lora: Lora, engine: EngineConfig) -> None:
    """The library would drop some of these faults silently, and fail the whole batch on others."""
    rank = engine.build.lora_config.max_lora_rank
    complaints = {
        complaint: None for key, module in lora.items() for complaint in _complaints(key, module, engine, rank)
    }
    refuse_all("ADAPTER_DOES_NOT_FIT", "lora: the engine cannot serve this adapter", list(complaints))


def _complaints(key: ModuleKey, module: LoraModule, engine: EngineConfig, rank: int) -> list[str]:
    dora = module.gain is not None
    found = {
        f"it was built without the target {key.module}": key.module not in engine.lora_targets,
        f"its highest rank is {rank}": len(module.a) > rank,
        f"it has no {key.stack} layer {key.layer}": (
            key.stack != "decoder" or key.layer >= engine.model.num_hidden_layers
        ),
        "it was built without engine.dora": dora and not engine.plugins.dora_plugin,
        f"its DoRA would scale the bias of {key.module} too (use merge_lora or backend=native)": (
            dora and engine.model.has_bias(key.module)
        ),
    }
    return [complaint for complaint, applies in found.items() if applies]


def pack_lora(lora: Lora, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights and the config: one row for each module, whole, which the library splits over the ranks."""
    rows = [[part for part in (module.a, module.b, module.gain) if part is not None] for module in lora.values()]
    weights = torch.zeros(len(rows), max(sum(part.numel() for part in row) for row in rows), dtype=dtype)
    for packed, row in zip(weights, rows, strict=True):
        values = torch.cat([part.flatten() for part in row])
        packed[: len(values)] = values
    config = [
        [MODULE_IDS[key.module], key.layer, len(module.a), module.gain is not None] for key, module in lora.items()
    ]
    return weights, torch.tensor(config, dtype=torch.int32)
