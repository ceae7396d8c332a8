"""How the survey says that a model cannot run on packed tokens."""

from collections.abc import Iterator
from contextlib import contextmanager


class Unfit(Exception):
    """The message is a clause about the model."""


@contextmanager
def unfit_on_error(clause: str) -> Iterator[None]:
    try:
        yield
    except Unfit:
        raise
    except Exception as error:  # The library's failures share no type.
        raise Unfit(f"{clause} ({type(error).__name__}: {' '.join(str(error).split())[:200]})") from error
