"""`GenerationOptions` as a caller states them: those that `Decoding` declares, and those that end in the front."""

from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import msgspec
from msgspec import Meta

from model_executors.options import MAX_WORD_CHARACTERS, Option, Way, Word, declared, up_to
from model_executors.protocol import Decoding


class _FrontOptions(msgspec.Struct, frozen=True, kw_only=True):
    """No executor sees these."""

    ignore_eos: Annotated[bool, Option(bool, "rule")] = False
    stop: Annotated[tuple[str, ...], Option(up_to(64, Word), "rule")] = ()
    stop_token_ids: Annotated[tuple[int, ...], Option(up_to(64, int), "rule", token_ids=True)] = ()
    bad_words: Annotated[tuple[str, ...], Option(up_to(4096, Word), "rule", in_all=MAX_WORD_CHARACTERS)] = ()
    decoder_prefix: Annotated[tuple[int, ...], Option(up_to(1 << 17, int), "rule", token_ids=True)] = ()
    skip_special_tokens: Annotated[bool, Option(bool, "rule")] = True
    truncate_prompt_tokens: Annotated[int | None, Option(Annotated[int, Meta(ge=-1, lt=2**31)], "rule")] = None


DECLARED = declared(Decoding) | declared(_FrontOptions)
# What each option is when nothing asks for more.
IDLE = {field.name: field.default for kind in (Decoding, _FrontOptions) for field in msgspec.structs.fields(kind)}


def going(*ways: Way) -> tuple[str, ...]:
    """The names of the options that reach the executor in one of these ways."""
    return tuple(name for name, option in DECLARED.items() if option.way in ways)


def _plain_type(option: Option) -> Any:
    plain = get_args(option.accepts)[0] if get_origin(option.accepts) is Annotated else option.accepts
    return get_origin(plain) or plain


# Gives the values of the lists, maps and texts.
sized_values = attrgetter(*(name for name, option in DECLARED.items() if _plain_type(option) in (tuple, dict, str)))


def _field(name: str, option: Option) -> tuple[str, Any, Any]:
    """`None` stands for unset, wherever that differs from stating the idle value."""
    if (collection := _plain_type(option)) in (tuple, dict):
        return name, option.accepts, collection()
    if IDLE[name] is None or option.from_model or option.way == "sampling" or NoneType in get_args(option.accepts):
        return name, option.accepts | None, None
    return name, option.accepts, IDLE[name]


class _Checked(msgspec.Struct, frozen=True):
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        # `Meta` takes no bound beyond a signed 64-bit number.
        if self.seed and self.seed >= 2**64:
            raise ValueError("seed must be below 2^64")


if TYPE_CHECKING:
    Options = _Checked
else:
    _FIELDS = [_field(name, option) for name, option in DECLARED.items()]
    Options = msgspec.defstruct("Options", _FIELDS, bases=(_Checked,), kw_only=True, omit_defaults=True)


_GUIDES = going("guide")


def guides(options: Options) -> list[str]:
    return [name for name in _GUIDES if getattr(options, name)]
