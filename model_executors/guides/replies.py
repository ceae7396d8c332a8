"""The grammar of a chat's whole reply: reasoning and text are free, calls and a guided answer are not.

Marks count as text here, whichever tokens spell them, so that the grammar and the parser see the same thing.
"""

from typing import Any

from model_executors.guides.arguments import Arguments
from model_executors.guides.lark import Lark, either, literal, one_of, without
from model_formats.text.dialects.form import Function, ReplyForm
from model_formats.text.dialects.parser import ReplyParser
from model_formats.text.dialects.schemas import SchemaError
from model_formats.text.dialects.table import ID, Spellings
from service_core.errors import InvalidArgument


def reply_grammar(lark: Lark, form: ReplyForm, answer: str) -> str:
    """`answer` is the rule for a guided answer, or empty."""
    dialect, body = form.dialect, lark.rule(_body(lark, form, answer))
    if not (form.may_reason or form.start == "reasoning"):
        return lark.source(body)
    forced = bool(answer) or (form.may_call and form.choice == "required")
    thought = f"{lark.lazy('TEXT ' + literal(dialect.reasoning_close))} {body}" + ("" if forced else " | TEXT")
    if form.start == "reasoning":
        return lark.source(thought)
    opening = lark.lazy(f"{'GAP' if forced else 'SPACE'} {literal(dialect.reasoning_open)}")
    return lark.source(f"{opening} ({thought}) | {body}")


def _body(lark: Lark, form: ReplyForm, answer: str) -> str:
    dialect = form.dialect
    headers = one_of(dialect.answer_open if answer else (*dialect.answer_open, dialect.remark_open))
    headed = bool(dialect.answer_open) and form.start != "text"
    last = f"{headers if headed else ''} {answer or 'TEXT'}"
    if not form.functions:
        return last
    opening, earlier = one_of(dialect.opening), ""
    if headed and not answer:
        earlier = f"({headers} {lark.lazy('TEXT ' + literal(dialect.reasoning_close))})*"
    if not form.may_call:
        if answer or headed:
            return f"{earlier} {last}"
        return lark.terminal(f"TEXT & ~(SPACE {opening} TEXT)" if dialect.leads else without(opening))
    calls, repeats = _calls(lark, form), form.parallel and dialect.parallel and not dialect.closing
    only_calls = f"{lark.lazy('GAP ' + opening)} {calls}"
    only_calls = f"({only_calls})+ GAP" if repeats else only_calls
    if form.choice == "required":
        return only_calls
    if answer or headed:
        return f"{earlier} ({only_calls} | {last})"
    call = f"{lark.lazy(('SPACE ' if dialect.leads else 'TEXT ') + opening)} {calls}"
    return f"({call})* TEXT" if repeats else f"{call} | TEXT"


def _calls(lark: Lark, form: ReplyForm) -> str:
    """What follows an opening."""
    dialect = form.dialect
    call = lark.rule(f"{either(_call(lark, form, each) for each in form.functions)} {_spelt(dialect.after_arguments)}")
    more = f"({one_of(dialect.between)} {call})*" if dialect.closing and form.parallel else ""
    return lark.rule(f"{one_of(dialect.before_first)} {call} {more} {literal(dialect.closing)}")


def _call(lark: Lark, form: ReplyForm, function: Function) -> str:
    dialect = form.dialect
    try:
        arguments = Arguments(lark, dialect, function).grammar()
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        problem = str(error) if isinstance(error, SchemaError) else "its parameters are no JSON schema"
        raise uncallable(form, function, problem) from None
    return f"{literal(dialect.before_name + function.name)} {_spelt(dialect.after_name)} {arguments}"


def uncallable(form: ReplyForm, function: Function, problem: str) -> InvalidArgument:
    advice = " Setting its `strict` to false passes over keywords that cannot be enforced." * function.strict
    message = f"tools: {function.name} cannot be called in the {form.dialect.name} dialect: {problem}.{advice}"
    return InvalidArgument("INVALID_GUIDE", message)


def _spelt(spellings: Spellings) -> str:
    return either(" /[A-Za-z0-9]{9}/ ".join(map(literal, each.split(ID))) for each in spellings)


class BudgetedMatcher:
    """A matcher that allows only the closing mark once the reasoning has had its tokens."""

    def __init__(self, matcher: Any, tokenizer: Any, form: ReplyForm) -> None:
        """`matcher` is at its start."""
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._form = form
        self._parser = ReplyParser(form)
        self._left = form.max_reasoning_tokens or 0
        self._closing = tokenizer.tokenize_str(form.dialect.reasoning_close)
        self._closed = 0
        # The end of the text, as far as it could be the start of the opening mark.
        self._tail = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matcher, name)

    def deep_copy(self) -> "BudgetedMatcher":
        """Only for a matcher at its start; `for_drafts` copies one that has begun."""
        return BudgetedMatcher(self._matcher.deep_copy(), self._tokenizer, self._form)

    def for_drafts(self, drafts: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
        """A parser cannot be copied. So this gives a copy without the budget, and the drafts that cannot use it up."""
        text = self._tail
        for count, token in enumerate(drafts, 1):
            text += self._text_of(token)
            if count >= self._left and (self._parser.in_reasoning or self._form.dialect.reasoning_open in text):
                return self._matcher.deep_copy(), drafts[: count - 1]
        return self._matcher.deep_copy(), drafts

    def consume_token(self, token: int) -> None:
        self._closed += token == self._due()
        self._left -= self._parser.in_reasoning
        self._matcher.consume_token(token)
        self._parser.feed(text := self._text_of(token))
        self._tail = (self._tail + text)[1 - len(self._form.dialect.reasoning_open) :]

    def is_accepting(self) -> bool:
        return self._due() is None and bool(self._matcher.is_accepting())

    def compute_bitmask(self) -> bytes:
        bits: bytes = self._matcher.compute_bitmask()
        return bits if (token := self._due()) is None else (1 << token).to_bytes(len(bits), "little")

    def _text_of(self, token: int) -> str:
        return str(self._tokenizer.decode_bytes([token]).decode(errors="replace"))

    def _due(self) -> int | None:
        if self._left > 0 or not self._parser.in_reasoning:
            return None
        rest = self._closing[self._closed :]
        # Half a character must be finished first.
        return rest[0] if rest and self._matcher.validate_tokens(rest[:1]) else None
