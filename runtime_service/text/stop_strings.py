"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

from model_executors.automaton import START, Automaton


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    __slots__ = ("_automaton", "_firsts", "_held", "_state", "found", "match")

    def __init__(self, stops: Sequence[str]) -> None:
        self._automaton = Automaton(stops)
        self._firsts = frozenset(stop[0] for stop in stops)
        self._state = START
        self._held = ""
        self.found = False
        self.match = ""

    def add(self, piece: str) -> str:
        """The text that is now safe to send. Once `found` is set, there is no more."""
        if not self._held and self._firsts.isdisjoint(piece):
            return piece
        automaton, text, spans = self._automaton, self._held + piece, []
        for end, character in enumerate(piece, len(self._held) + 1):
            self._state = automaton.step(self._state, character)
            if length := automaton.matched[self._state]:
                spans.append((end - length, end))
        if spans:
            start, end = min(spans)
            self.match = text[start:end]
            self.found, self._held, self._state = True, "", START
            return text[:start]
        safe = len(text) - automaton.depth[self._state]
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
