"""What an executor can be told to do between two steps, besides running requests."""

from typing import ClassVar

import msgspec

from service_core.failure import Failure


class BaseCommand(msgspec.Struct, frozen=True, tag=True):
    # Whether it waits for all earlier requests to end, and holds back later ones.
    needs_idle: ClassVar[bool] = False


class Sleep(BaseCommand, frozen=True):
    """Give back the device's memory. Only `Wake` may follow."""

    needs_idle: ClassVar[bool] = True


class Wake(BaseCommand, frozen=True):
    """If the memory is not there, this is refused with `OUT_OF_MEMORY` and the executor sleeps on."""


Command = Sleep | Wake


class Outcome(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Why the command was refused, which leaves the executor as it was.
    failure: Failure | None = None
