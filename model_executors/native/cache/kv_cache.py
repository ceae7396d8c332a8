"""The pool of pages that holds every layer's keys and values."""

import math

import torch
from torch import Tensor

from model_executors.native.kernels.weight import FP8
from model_formats.spec.attention import AttentionBlock
from model_formats.spec.stack import StackSpec


class KvCache:
    """A page has room for `page_size` tokens in every layer, of self-attention or of cross-attention."""

    def __init__(self, spec: StackSpec, pages: int, page_size: int, device: torch.device) -> None:
        self.page_size = page_size
        data = torch.zeros(_shape(spec, pages, page_size), dtype=_dtype(spec), device=device)
        self.layers = data.unbind()
        self._bytes = data.view(torch.uint8)

    def copy_pages(self, source: Tensor, target: Tensor) -> None:
        """Every source is read before any target is written."""
        self._bytes[:, :, target] = self._bytes[:, :, source]


def page_bytes(spec: StackSpec, page_size: int) -> int:
    return math.prod(_shape(spec, 1, page_size)) * _dtype(spec).itemsize


def _shape(spec: StackSpec, pages: int, page_size: int) -> tuple[int, ...]:
    ((heads, size),) = {(block.num_kv_heads, block.head_size) for block in spec.blocks(AttentionBlock)}
    return spec.num_layers, 2 * heads, pages, page_size, size


def _dtype(spec: StackSpec) -> torch.dtype:
    return FP8 if spec.fp8_cache else getattr(torch, spec.dtype)
