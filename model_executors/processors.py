"""Logits processors that the operator has installed. Requests choose them by name and never send code."""

from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from service_core.errors import FailedPrecondition

if TYPE_CHECKING:
    from torch import Tensor

ENTRY_POINT_GROUP = "enginehouse.logits_processors"

# Takes the decoder's prompt, the tokens generated so far and the float32 logits, which it changes in place.
LogitsProcessor = Callable[[Sequence[int], Sequence[int], "Tensor"], None]


def installed_processors() -> dict[str, LogitsProcessor]:
    processors = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            processors[entry.name] = entry.load()
        except Exception as error:
            raise FailedPrecondition(
                "LOGITS_PROCESSOR_BROKEN",
                f"the logits processor {entry.name!r} ({entry.value}) does not load: {error}. Mend or uninstall it.",
            ) from error
    return processors
