"""Checks that the pool's books agree with what running requests hold."""

from collections import Counter

from model_executors.native.cache.tiered_pool import TieredPool
from model_executors.native.kernels.batch import PADDING_PAGE


def audit(scheduler):
    cache, pool = scheduler.cache, scheduler.cache.pool
    owners = {*scheduler.running, *(sequence for job in scheduler.running for sequence in job.sequences)}
    holders, sizes = Counter(), {}
    for group in cache._groups:
        assert group._holdings.keys() <= owners, "a request that is not running holds pages"
        for holding in group._holdings.values():
            pages = [page for page in getattr(holding, "pages", holding) if page != PADDING_PAGE]
            holders.update(pages)
            sizes |= dict.fromkeys(pages, group.page_blocks)
    assert holders == {page: count for page, count in enumerate(pool._holders) if count}
    claims = scheduler._claims
    claimed = sum(job.claimed_blocks for job in scheduler.running) + sum(blocks for _, blocks in claims._borrowed)
    assert 0 <= claims._unclaimed == pool.total - claimed
    audit_pool(pool, sizes)


def audit_pool(pool, sizes):
    """`sizes` are those of the pages that are held."""
    held, idle = ([block for page in each for block in pool.blocks(page, each[page])] for each in (sizes, pool._idle))
    assert sorted(held + idle + pool._blank) == list(range(1, pool.total + 1)), "a block is lost or given out twice"
    assert pool.free == pool.total - len(held)
    assert {page: key for key, page in pool._page_by_key.items()} == pool._key_by_page
    assert pool._idle.keys() <= pool._key_by_page.keys() <= sizes.keys() | pool._idle.keys()
    if isinstance(pool, TieredPool):
        audit_pool(pool.host, dict(pool._sources))
        assert list(pool._unsaved.items()) == list(pool._idle.items())[len(pool._idle) - len(pool._unsaved) :]
        assert pool._unsaved_blocks == sum(pool._unsaved.values())
        assert pool._latest_transfer.keys() <= pool._key_by_page.keys()
        assert sizes or not pool._provisional
