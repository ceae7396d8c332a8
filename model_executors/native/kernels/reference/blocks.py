"""Copies between blocks of the cache."""

from torch import Tensor


def copy_blocks(memory: Tensor, sources: Tensor, targets: Tensor) -> None:
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        if source != target:
            memory[:, target] = memory[:, source]
