"""Splits a reply into reasoning, text and calls while it is written. No piece of a mark reaches any of them."""

import contextlib
import functools
from dataclasses import dataclass, field

from model_formats.text.dialects import arguments
from model_formats.text.dialects.form import ReplyForm
from model_formats.text.dialects.scanner import SPACE, Emit, Reader, Scanner, TextEnded, drop, marks
from model_formats.text.dialects.schemas import argument_types
from model_formats.text.dialects.table import ID, Spellings


@dataclass(slots=True)
class Call:
    name: str
    # Pieces of JSON text.
    arguments: list[str] = field(default_factory=list)
    complete: bool = False


class ReplyParser:
    """`reasoning`, `text` and each call's `arguments` grow. Their reader may empty them, but not replace them."""

    def __init__(self, form: ReplyForm, silent: Spellings = ()) -> None:
        """`silent` marks are left out of free text where they mean nothing."""
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.calls: list[Call] = []
        self.in_reasoning = False
        # A grammar has counted every character here, so none may be left out.
        self.verbatim = bool(form.guide)
        self._form = form
        self._dialect = form.dialect
        self._silent = silent
        self._opening = form.dialect.opening if form.may_call else ()
        self._scanner = Scanner()
        self._scanner.start(self._read())
        self.feed = self._scanner.feed

    def finish(self, cut_off: bool = False) -> None:
        self._scanner.cut_off = cut_off
        self.feed(None)

    def _read(self) -> Reader[None]:
        with contextlib.suppress(TextEnded):
            yield from self._reply()
        while True:
            yield

    def _reply(self) -> Reader[None]:
        form, dialect, scanner = self._form, self._dialect, self._scanner
        headers = (*dialect.answer_open, dialect.remark_open)
        thinking = dialect.reasoning_open if form.may_reason else ""
        mark = dialect.reasoning_open if form.start == "reasoning" else ""
        if form.start == "text":
            mark = yield from self._text(bool(form.guide))
        # White space that only parts the text from a mark is left out.
        after_mark = form.start != "fresh"
        while True:
            if mark in self._opening:
                yield from self._calls()
                thinking = ""
            elif mark and mark == dialect.reasoning_open:
                yield from self._reason()
                thinking, after_mark = thinking if dialect.answer_open else "", True
            space = yield from scanner.spaces()
            if mark := (yield from scanner.opens(marks(thinking, *self._opening, *headers))):
                after_mark = True
                if mark in headers:
                    mark = yield from self._text(bool(form.guide) and mark != dialect.remark_open)
                continue
            if form.guide == "json_schema" or (after_mark and (self.calls or not form.guide)):
                space = space.rpartition("\n")[2]
            mark = yield from self._text(bool(form.guide) and not self.calls, space)
            thinking, after_mark = "", True

    def _reason(self) -> Reader[None]:
        self.in_reasoning, self.verbatim = True, False
        yield from self._scanner.spaces()
        yield from self._free((self._dialect.reasoning_close,), self.reasoning.append, "")
        self.in_reasoning, self.verbatim = False, bool(self._form.guide)

    def _text(self, guided: bool, space: str = "") -> Reader[str]:
        self.verbatim = guided
        if guided:
            self.text.append(space)
            return (yield from self._scanner.until(marks(), self.text.append))
        ends = self._opening if self._form.calls_follow_text else ()
        if self._dialect.answer_open:
            ends = (self._dialect.reasoning_close,)
        return (yield from self._free(ends, self.text.append, space))

    def _free(self, ends: Spellings, emit: Emit, space: str) -> Reader[str]:
        """Up to one of `ends`, less the white space before it."""
        held = [space] if space else []

        def trimmed(text: str) -> object:
            if not held and text[-1] not in SPACE:
                return emit(text)
            if kept := text.rstrip(SPACE):
                if held:
                    emit("".join(held))
                    held.clear()
                emit(kept)
            if kept != text:
                held.append(text[len(kept) :])
            return None

        wanted, mark = marks(*ends, *self._silent), ""
        if not ends:
            emit("" if self.calls else space)
        try:
            while mark not in ends:
                mark = yield from self._scanner.until(wanted, trimmed if ends else emit)
        except TextEnded:
            if ends and not self.calls:
                emit("".join(held))
            raise
        return mark

    def _calls(self) -> Reader[None]:
        dialect, scanner = self._dialect, self._scanner
        self.verbatim = True
        if dialect.before_name:
            yield from scanner.until(marks(dialect.before_name))
        yield from self._call()
        while (
            dialect.closing
            and (yield from scanner.until(marks(dialect.before_name, dialect.closing))) != dialect.closing
        ):
            yield from self._call()
        self.verbatim = False

    def _call(self) -> Reader[None]:
        dialect, scanner = self._dialect, self._scanner
        tagged = dialect.arguments == "tags"
        ends = arguments.tag_ends(dialect, dialect.after_name[0]) if tagged else dialect.after_name
        name: list[str] = []
        end = yield from self._past(ends, name.append)
        self.calls.append(call := Call("".join(name)))
        emit = call.arguments.append
        if tagged:
            schema = next((each.parameters for each in self._form.functions if each.name == call.name), "{}")
            types_of = functools.partial(argument_types, schema)
            yield from arguments.read_tags(scanner, emit, dialect, end == ends[0], types_of)
        elif dialect.arguments == "bare":
            yield from arguments.read_bare(scanner, emit, dialect.quote)
        else:
            yield from scanner.spaces()
            yield from arguments.read_json(scanner, emit)
        if not tagged and dialect.after_arguments[0]:
            yield from self._past(dialect.after_arguments, drop)
        call.complete = True

    def _past(self, spellings: Spellings, emit: Emit) -> Reader[str]:
        """An id that the model writes is passed over, since it need not be unique."""
        rests = dict(spelling.partition(ID)[::2] for spelling in spellings)
        mark = yield from self._scanner.until(marks(*rests), emit)
        if rests[mark]:
            yield from self._scanner.until(marks(rests[mark]))
        return mark
