"""Forms cache groups from the layers' needs, and packs each group's layers into blocks of one size.

The cache's memory is [lanes, blocks, lane bytes]. In each block, a lane holds one vector, such as one head's key, for
a page's tokens. A group with more vectors than there are lanes takes several blocks for a page, each with a page table
of its own. Gemma 2 has as many layers with a window as without, so a page of either group is one block; with two
windows to each full layer, the window group's pages would be two.

A sequence's recurrent state fills whole blocks, which one row of the last table lists.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from model_executors.native.cache.groups.base import Retention
from model_executors.native.cache.needs import CacheNeed, StateNeed, earlier_tokens
from model_executors.native.scheduling.step import SOURCE_LENS

# Fewer lanes waste less memory, but each further table is work for the host. It must save this share of the cache.
_TABLE_COST = 0.01
# Without attention, pages hold nothing but still name prefixes. A state is as large as this many.
_EMPTY_PAGES_IN_STATE = 256

# Needs of one shape that lie side by side in the same lanes, because their vectors are shorter than the longest.
_Shelf = list[CacheNeed]


class Place(NamedTuple):
    """Where in the blocks of which table a need's first vector lies."""

    table: int
    lane: int
    offset: int  # in bytes


@dataclass(frozen=True)
class CacheLayout:
    page_size: int
    lanes: int
    lane_bytes: int
    # Each group's page tables.
    groups: dict[Retention, range]
    places: dict[CacheNeed, Place]
    # The blocks of one sequence's recurrent state, and each layer's first vector in them.
    state_blocks: int
    state_places: dict[StateNeed, int]

    @property
    def state_table(self) -> int:
        return SOURCE_LENS + 1 + sum(map(len, self.groups.values()))

    @property
    def block_bytes(self) -> int:
        return self.lanes * self.lane_bytes

    @property
    def source_blocks(self) -> int:
        """For a page of the encoder's source."""
        return sum(len(tables) for retention, tables in self.groups.items() if retention.kind.holds_source)

    @property
    def page_blocks(self) -> int:
        """For a page of a sequence's tokens in every layer: the unit of the cache's size, as users see it."""
        return sum(map(len, self.groups.values())) - self.source_blocks

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def table_columns(self, tokens: int, source_tokens: int) -> list[int]:
        """The width of each of the device's tables, `SOURCE_LENS` first."""
        columns = [1]
        for retention, tables in self.groups.items():
            columns += [self.pages_for(source_tokens if retention.kind.holds_source else tokens)] * len(tables)
        return [*columns, 1 + self.state_blocks] if self.state_blocks else columns


def lay_out(needs: Iterable[CacheNeed], page_size: int, states: Sequence[StateNeed] = ()) -> CacheLayout:
    # Groups without a window come first: they bound a prefix hit the soonest.
    distinct = sorted(dict.fromkeys(needs), key=lambda need: need.retention.window is not None)
    if not distinct:
        vectors = -(-sum(state.vectors for state in states) // (_EMPTY_PAGES_IN_STATE * page_size))
        distinct = [CacheNeed(earlier_tokens(), vectors, states[0].size, torch.float32)]
    # Kernels count the distance between two pages in vectors.
    unit = math.lcm(*(need.vector_bytes for need in distinct), *(state.vector_bytes for state in states))
    lane_bytes = -(-page_size * max(need.vector_bytes for need in distinct) // unit) * unit
    shelves = _shelves(distinct, lane_bytes // page_size)
    tallest = max(need.vectors for need in distinct)
    choices = {max(lanes, tallest) for own in shelves.values() for lanes in accumulate(map(_height, own))}
    lanes = min(sorted(choices), key=lambda lanes: _cost(shelves, lanes))

    groups, places, table = {}, {}, SOURCE_LENS + 1
    for retention, own in shelves.items():
        blocks = _fill(own, lanes)
        groups[retention] = range(table, table + len(blocks))
        for block in blocks:
            for shelf, lane in zip(block, accumulate(map(_height, block), initial=0), strict=False):
                for index, need in enumerate(shelf):
                    places[need] = Place(table, lane, index * page_size * need.vector_bytes)
            table += 1
    state_places, state_bytes = {}, 0
    for state in states:
        state_places[state] = first = -(-state_bytes // state.vector_bytes)
        state_bytes = (first + state.vectors) * state.vector_bytes
    state_blocks = -(-state_bytes // (lanes * lane_bytes))
    return CacheLayout(page_size, lanes, lane_bytes, groups, places, state_blocks, state_places)


def _shelves(needs: list[CacheNeed], token_bytes: int) -> dict[Retention, list[_Shelf]]:
    alike = defaultdict(list)
    for need in needs:
        alike[need.retention, need.vectors, need.vector_bytes].append(need)
    shelves: dict[Retention, list[_Shelf]] = defaultdict(list)
    for (retention, _, vector_bytes), members in alike.items():
        abreast = token_bytes // vector_bytes
        shelves[retention] += [members[first : first + abreast] for first in range(0, len(members), abreast)]
    return shelves


def _height(shelf: _Shelf) -> int:
    return shelf[0].vectors


def _fill(shelves: list[_Shelf], lanes: int) -> list[list[_Shelf]]:
    blocks: list[list[_Shelf]] = []
    room = 0
    for shelf in shelves:
        if _height(shelf) > room:
            blocks.append([])
            room = lanes
        blocks[-1].append(shelf)
        room -= _height(shelf)
    return blocks


def _cost(shelves: dict[Retention, list[_Shelf]], lanes: int) -> float:
    blocks = {retention: len(_fill(own, lanes)) for retention, own in shelves.items()}

    def waste(groups: list[Retention]) -> float:
        used = sum(_height(shelf) for retention in groups for shelf in shelves[retention])
        return 1 - used / (lanes * sum(blocks[retention] for retention in groups)) if groups else 0

    # A short sequence has pages in all groups alike, and a long one mostly in those without a window.
    unbounded = [retention for retention in shelves if retention.window is None]
    return max(waste(list(shelves)), waste(unbounded)) + _TABLE_COST * sum(blocks.values())
