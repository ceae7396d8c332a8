"""Pages of a sorted list. A token holds the last key, so entries added or removed meanwhile shift nothing."""

import base64
import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

from service_core.errors import InvalidArgument

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
_PREFIX = "after:"

T = TypeVar("T")


def page(entries: Iterable[T], key: Callable[[T], str], size: int, token: str) -> tuple[list[T], str]:
    """One page in the order of the unique `key`, and the next page's token."""
    size, after = page_size(size), decode_token(token)
    found = heapq.nsmallest(size + 1, (entry for entry in entries if not token or key(entry) > after), key=key)
    return found[:size], encode_token(key(found[size - 1])) if len(found) > size else ""


def page_size(requested: int) -> int:
    if requested < 0:
        raise InvalidArgument("INVALID_PAGE_SIZE", f"page_size is {requested}; it cannot be negative.")
    return min(requested or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def encode_token(position: str) -> str:
    return base64.urlsafe_b64encode((_PREFIX + position).encode()).decode()


def decode_token(token: str) -> str:
    """The empty token gives the empty position."""
    try:
        text = base64.urlsafe_b64decode(token).decode()
    except ValueError:
        text = ""
    if token and not text.startswith(_PREFIX):
        raise InvalidArgument("INVALID_PAGE_TOKEN", "page_token is not the next_page_token of an earlier page.")
    return text.removeprefix(_PREFIX)
