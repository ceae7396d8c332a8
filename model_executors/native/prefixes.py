"""What happens to all cached prefixes at once, the drafter's included. Call these on the leader, inside
`Rank.active`, while no request is running. Requests may be waiting."""

from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.cache.pool import PagePool
from model_executors.native.rank import Rank
from model_executors.native.speculation.model_drafter import ModelDrafter


def forget_prefixes(cache: CacheMap, rank: Rank) -> None:
    """For new weights: nothing that was computed so far is found again."""
    for pool in _pools(cache, rank):
        pool.forget()


def offload_prefixes(cache: CacheMap, rank: Rank) -> None:
    """For giving up the device's memory: afterwards no page there is needed."""
    for pool in _pools(cache, rank):
        pool.evict_all()


def _pools(cache: CacheMap, rank: Rank) -> list[PagePool]:
    return [cache.pool, rank.drafter.pages.pool] if isinstance(rank.drafter, ModelDrafter) else [cache.pool]
