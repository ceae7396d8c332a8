"""A grammar process: follows its guides through their grammars, and answers with masks."""

import contextlib
import heapq
import mmap
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from model_executors.guides.grammars import checked, compile_grammar, vocabulary
from model_executors.guides.messages import CALLS, GUIDE, KEPT_MASKS, NO_GUIDE, Answer, Grammar, Numbering, Orders
from model_executors.guides.replies import BudgetedMatcher
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel
from service_core.processes.limits import limit_memory

_MEMORY_BYTES = 1 << 30
# New guides start for this long between two looks at the running ones.
_STARTING_SECONDS = 0.001
# A guide lags once its masks have overrun the first of these by the second in all.
_MASK_SECONDS = 0.005
_LAG_SECONDS = 0.25


@dataclass(slots=True)
class _Compiled:
    """Its copies share one lexer, so that each profits from the states that the others have built."""

    grammar: Grammar
    matcher: Any = None
    kept: bool = True


@dataclass(slots=True)
class _Guide:
    id: int
    compiled: _Compiled
    end_ids: tuple[int, ...]
    tokens: list[int]
    matcher: Any = None
    shares_lexer: bool = False
    lag: float = 0.0


def serve(channel: Channel) -> None:
    progress = memoryview(mmap.mmap(channel.receive_descriptor(), 0)).cast("q")
    limit_memory(_MEMORY_BYTES)
    # A new process's first touch of the vocabulary is slow, and must not count against a grammar.
    with contextlib.suppress(ServiceError):
        compile_grammar(Grammar("json_schema", "{}")).compute_bitmask()
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(progress).run(channel)


class _Server:
    def __init__(self, progress: memoryview) -> None:
        self._progress = progress
        self._grammars: dict[int, _Compiled] = {}
        self._guides: dict[int, _Guide] = {}
        # Those in the middle of an output first, then short grammars before long ones.
        self._starting: list[tuple[bool, int, int]] = []
        self._masks = Numbering(KEPT_MASKS)
        self._cpu_seconds = 0.0

    def run(self, channel: Channel) -> None:
        while True:
            orders = channel.receive(Orders, 0 if self._starting else None)
            self._cpu_seconds = time.process_time()
            answers = self._obey(orders) if orders else []
            until = time.monotonic() + _STARTING_SECONDS
            while self._starting and not (answers and time.monotonic() > until):
                answers.append(self._answer(heapq.heappop(self._starting)[2]))
            self._note(NO_GUIDE)
            if answers:
                channel.send(answers)

    def _obey(self, orders: Orders) -> list[Answer]:
        for start in orders.starts:
            if start.grammar is not None:
                if old := self._grammars.get(start.grammar_number):
                    old.matcher, old.kept = None, False
                self._grammars[start.grammar_number] = _Compiled(start.grammar)
            compiled = self._grammars[start.grammar_number]
            self._guides[start.guide] = _Guide(start.guide, compiled, start.end_ids, start.tokens)
            heapq.heappush(self._starting, (not start.tokens, len(compiled.grammar.text), start.guide))
        for guide in orders.drops:
            self._guides.pop(guide, None)
        return [self._answer(*advance) for advance in orders.advances]

    def _answer(self, guide_id: int, tokens: tuple[int, ...] = (), drafts: tuple[int, ...] = ()) -> Answer:
        if (guide := self._guides.get(guide_id)) is None:
            return Answer(guide_id)
        self._note(guide_id)
        try:
            try:
                answer = self._advance(guide, tokens, drafts) if tokens else self._start(guide)
            except ServiceError:
                # A lexer's error is permanent, and another request's output may have caused it.
                guide.compiled.matcher = None
                if not guide.shares_lexer:
                    raise
                guide.compiled = _Compiled(guide.compiled.grammar, kept=False)
                answer = self._start(guide)
        except ServiceError as error:
            answer = Answer(guide_id, failure=Failure.of(error))
        if answer.mask_number is None or not guide.tokens:
            del self._guides[guide_id]
        return answer

    def _start(self, guide: _Guide) -> Answer:
        compiled, guide.shares_lexer = guide.compiled, False
        if (matcher := compiled.matcher) is None:
            matcher = compile_grammar(compiled.grammar)
            # The first mask can exhaust the lexer, which shows only at the next.
            for _ in range(2):
                (probe := matcher.deep_copy()).compute_bitmask()
                checked(probe, compiled.grammar)
            compiled.matcher = matcher if compiled.kept else None
        guide.matcher, guide.shares_lexer = matcher.deep_copy(), compiled.kept
        for token in guide.tokens:
            self._note(guide.id)
            guide.matcher.consume_token(token)
        return self._mask(guide)

    def _advance(self, guide: _Guide, tokens: tuple[int, ...], drafts: tuple[int, ...]) -> Answer:
        began = time.monotonic()
        guide.tokens += tokens
        for token in tokens:
            guide.matcher.consume_token(token)
        answer = self._mask(guide)
        if drafts and answer.mask_number is not None:
            answer.ahead = tuple(self._masks_ahead(guide, drafts))
        if (seconds := time.monotonic() - began) > _MASK_SECONDS:
            # It may only have been waiting for a core. This clock is too costly to read for every mask.
            before, self._cpu_seconds = self._cpu_seconds, time.process_time()
            seconds = min(seconds, self._cpu_seconds - before)
        guide.lag = max(0, guide.lag + seconds - _MASK_SECONDS * (len(tokens) + len(answer.ahead)))
        answer.lagging = guide.lag > _LAG_SECONDS
        return answer

    def _mask(self, guide: _Guide) -> Answer:
        matcher, grammar = guide.matcher, guide.compiled.grammar
        if guide.tokens and matcher.is_stopped():
            checked(matcher, grammar)
            return Answer(guide.id)
        may_end, bits = matcher.is_accepting(), matcher.compute_bitmask()
        checked(matcher, grammar)
        number, is_new = self._masks.number((bits, may_end, guide.end_ids))
        return Answer(guide.id, number, _with_end_ids(bits, may_end, guide.end_ids) if is_new else None)

    def _masks_ahead(self, guide: _Guide, drafts: tuple[int, ...]) -> Iterator[tuple[int, bytes | None]]:
        """On a copy, so that nothing has to be taken back. An error that matters comes again with the real token."""
        if isinstance(guide.matcher, BudgetedMatcher):
            matcher, drafts = guide.matcher.for_drafts(drafts)
        else:
            matcher = guide.matcher.deep_copy()
        trial = replace(guide, matcher=matcher)
        for token in drafts:
            self._note(guide.id)
            if not trial.matcher.try_consume_tokens([token]):
                return
            try:
                answer = self._mask(trial)
            except ServiceError:
                return
            if answer.mask_number is None:
                return
            yield answer.mask_number, answer.mask

    def _note(self, guide_id: int) -> None:
        self._progress[CALLS] += 1
        self._progress[GUIDE] = guide_id


def _with_end_ids(bits: bytes, may_end: bool, end_ids: tuple[int, ...]) -> bytes:
    """The request's end tokens stand in for the grammar's own."""
    mask = bytearray(bits)
    for token, allowed in [(vocabulary().eos_token, False), *((end_id, may_end) for end_id in end_ids)]:
        bit = 1 << token % 8
        mask[token // 8] = mask[token // 8] | bit if allowed else mask[token // 8] & ~bit
    return bytes(mask)
