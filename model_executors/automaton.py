"""Finds any of many patterns in a stream of tokens or characters, by Aho and Corasick's method."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

START = 0


class Automaton:
    """A state stands for the longest ending of the stream that begins a pattern.

    States are made when the stream first reaches them, so that patterns cost nothing until they nearly occur.
    """

    def __init__(self, patterns: Iterable[Sequence[Any]]) -> None:
        """The patterns are all tuples or all strings, and none is empty."""
        self._patterns: list[Any] = list(set(patterns))
        self._patterns.sort()
        # By state: the ending's length, the longest pattern that it ends with, and the next shorter ending's state.
        self.depth, self.matched, self.fallback = [0], [0], [-1]
        # The patterns that go on after the ending, which are neighbours in the sorted list.
        self._longer = [(0, len(self._patterns))]
        self._moves: list[dict[Any, int]] = [{}]

    def step(self, state: int, item: Any) -> int:
        unknown, following = [], START
        while state >= 0:
            if (known := self._moves[state].get(item)) is not None:
                following = known
                break
            unknown.append(state)
            state = self.fallback[state]
        for state in reversed(unknown):
            following = self._moves[state][item] = self._extend(state, item, following)
        return following

    def completions(self, state: int) -> list[Any]:
        """The items that make a pattern of this state's whole ending. Its fallbacks have further ones."""
        (first, last), depth = self._longer[state], self.depth[state]
        return [pattern[depth] for pattern in self._patterns[first:last] if len(pattern) == depth + 1]

    def _extend(self, state: int, item: Any, fallback: int) -> int:
        depth = self.depth[state]
        first = bisect_left(self._patterns, item, *self._longer[state], key=itemgetter(depth))
        last = bisect_right(self._patterns, item, first, self._longer[state][1], key=itemgetter(depth))
        if first == last:
            return fallback
        whole = len(self._patterns[first]) == depth + 1
        self.depth.append(depth + 1)
        self.matched.append(depth + 1 if whole else self.matched[fallback])
        self.fallback.append(fallback)
        self._longer.append((first + whole, last))
        self._moves.append({})
        return len(self.depth) - 1
