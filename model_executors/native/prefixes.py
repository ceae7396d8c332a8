"""What happens to all cached prefixes at once, the drafter's included. Call these on the leader, inside
`Rank.active`, while no request is running. Requests may be waiting."""

from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.rank import Rank
from model_executors.native.runner.inputs import PageChanges
from model_executors.native.speculation.model_drafter import ModelDrafter


def forget_prefixes(cache: CacheMap, rank: Rank) -> None:
    """For new weights: nothing that was computed so far is found again, in either tier."""
    cache.pool.forget()
    if isinstance(rank.drafter, ModelDrafter):
        rank.drafter.pages.pool.forget()


def offload_prefixes(cache: CacheMap, rank: Rank) -> None:
    """For giving up the device's memory: once each rank's stream has got here, nothing needs or touches the pages
    there. A host tier keeps as many as it can."""
    cache.pool.evict_all()
    rank.runner.map_pages(PageChanges([], [], cache.pool.transfers()))
    if isinstance(rank.drafter, ModelDrafter):
        rank.drafter.pages.pool.evict_all()
        rank.drafter.map_pages()
