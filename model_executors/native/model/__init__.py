"""The one transformer that runs every architecture, as its checkpoint's spec describes it."""

from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.model.loader import load_transformer
from model_executors.native.model.transformer import Transformer

__all__ = ["KvCache", "Transformer", "load_transformer"]
