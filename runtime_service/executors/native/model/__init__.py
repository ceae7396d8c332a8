"""The one transformer that runs every architecture, as its checkpoint's spec describes it."""

from runtime_service.executors.native.model.cache import KvCache
from runtime_service.executors.native.model.loader import load_transformer
from runtime_service.executors.native.model.transformer import Transformer

__all__ = ["KvCache", "Transformer", "load_transformer"]
