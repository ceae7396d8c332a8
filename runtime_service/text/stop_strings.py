"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    __slots__ = ("_held", "_stops", "found")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is now safe to send. Once `found` is set, there is no more."""
        text = self._held + piece
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found, self._held = True, ""
            return text[: min(starts)]
        safe = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; the text's length if there is none."""
    start = max(len(text) - len(stop), -1)
    while (start := text.find(stop[0], start + 1)) >= 0:
        if stop.startswith(text[start:]):
            return start
    return len(text)
