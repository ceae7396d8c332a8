"""What a child process asks of llguidance: index the vocabulary, and compile a grammar."""

import functools
import json
import re
import sys
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec.structs import replace
from tokenizers import Tokenizer

from model_executors.guides.lark import Lark, pattern
from model_executors.guides.messages import Grammar, Vocabulary
from model_executors.guides.replies import BudgetedMatcher, reply_grammar, uncallable
from model_formats.text.dialects.form import ReplyForm
from model_formats.text.dialects.schemas import without_truisms
from service_core.errors import InvalidArgument, Unimplemented

# Endless white space is valid JSON, and weak models fall into it.
_JSON_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
_END_OF_GRAMMAR = "<|end of grammar|>"
# Literals cost no more than their length, which llguidance's own limits would hold to a few thousand.
_CHOICES_FUEL = {"initial_lexer_fuel": 10**9, "step_lexer_fuel": 10**7}
_ERROR_CHARACTERS = 1000


@functools.cache
def vocabulary() -> Any:
    """llguidance's tokenizer, or why there is none. The fork server calls this, so that its children share it."""
    given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary)
    try:
        return index(given)
    except Exception as error:  # tokenizers raises plain ones.
        return f"llguidance cannot use this model's tokenizer: {error}"


def index(given: Vocabulary) -> Any:
    library = _with_end_token(given.tokenizer_json)
    end_id = library.token_to_id(_END_OF_GRAMMAR)
    tokenizer = LLTokenizer(library.to_str(), n_vocab=max(given.size, end_id + 1), eos_token=end_id)
    return (
        LLTokenizer(TokenizerWrapper(_AllText(tokenizer, set(library.get_vocab().values()))))
        if given.all_text
        else tokenizer
    )


class _AllText:
    """A tokenizer without special tokens. llguidance takes for special any added token that looks like one."""

    bos_token_id = None

    def __init__(self, indexed: Any, known: set[int]) -> None:
        self.eos_token_id = indexed.eos_token
        self.special_token_ids = [indexed.eos_token]
        self.tokens = [indexed.decode_bytes([each]) if each in known else b"" for each in range(indexed.vocab_size)]
        self._indexed = indexed

    def __call__(self, text: str) -> list[int]:
        return list(self._indexed.tokenize_str(text))


def compile_grammar(grammar: Grammar) -> Any:
    """A matcher at the grammar's start."""
    if isinstance(tokenizer := vocabulary(), str):
        raise Unimplemented("GUIDE_UNSUPPORTED", f"{grammar.field}: {tokenizer}")
    return matcher_for(tokenizer, grammar)


def matcher_for(tokenizer: Any, grammar: Grammar) -> Any:
    if grammar.is_reply:
        return _reply_matcher(tokenizer, grammar)
    limits = LLParserLimits(**_CHOICES_FUEL) if grammar.field == "choices" else None
    return checked(LLMatcher(tokenizer, _source(grammar), log_level=0, limits=limits), grammar)


def _reply_matcher(tokenizer: Any, grammar: Grammar) -> Any:
    form, answer = msgspec.json.decode(grammar.text, type=tuple[ReplyForm, str])
    matcher = _compile_reply(tokenizer, form, answer)
    if matcher.is_error():
        # llguidance names a line of our grammar, which says nothing to the caller.
        for function in form.functions if form.may_call else ():
            alone = _compile_reply(tokenizer, replace(form, functions=(function,), guide=""), "")
            if alone.is_error():
                raise uncallable(form, function, _problem(alone))
        raise InvalidArgument("INVALID_GUIDE", f"{form.guide or grammar.field}: {_problem(matcher)}")
    return matcher if form.max_reasoning_tokens is None else BudgetedMatcher(matcher, tokenizer, form)


def _compile_reply(tokenizer: Any, form: ReplyForm, text: str) -> Any:
    lark, answer = Lark(), ""
    if form.guide == "json_schema":
        answer = f"GAP {lark.json(without_truisms(json.loads(text)), _JSON_DEFAULTS)}"
    elif form.guide:
        answer = lark.terminal(pattern(text if form.guide == "regex" else _choices(text)))
    limits = LLParserLimits(**_CHOICES_FUEL) if form.guide == "choices" else None
    source = LLMatcher.grammar_from_lark(reply_grammar(lark, form, answer))
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


def _problem(matcher: Any) -> str:
    """A dump of the parser's state, or lines of the grammar, follow the message."""
    message: str = re.split(r"<state>|\n *\d+ \|", matcher.get_error(), maxsplit=1)[0]
    return re.sub(r"^at \d+\(\d+\): ", "", message).strip()[:_ERROR_CHARACTERS]


def checked(matcher: Any, grammar: Grammar) -> Any:
    if matcher.is_error():
        raise InvalidArgument("INVALID_GUIDE", f"{grammar.field}: {_problem(matcher)}")
    return matcher


def _source(grammar: Grammar) -> Any:
    if grammar.field == "regex":
        return LLMatcher.grammar_from_regex(grammar.text)
    if grammar.field == "choices":
        return LLMatcher.grammar_from_regex(_choices(grammar.text))
    try:
        schema = json.dumps(without_truisms(json.loads(grammar.text)))
        return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_DEFAULTS)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument("INVALID_GUIDE", f"json_schema is not a JSON schema: {error}") from error


def _choices(text: str) -> str:
    """As one pattern they are one lexeme. The parser takes only 2,000 alternatives."""
    return "|".join(map(_literal, json.loads(text)))


def _literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _with_end_token(tokenizer_json: bytes) -> Any:
    """The tokenizer as llguidance can read it, and a new token that ends grammars, so that no real one has to."""
    description = json.loads(tokenizer_json)
    description.update(padding=None, truncation=None)
    decoder = description["decoder"] or {}
    if decoder.get("type") == "Metaspace":
        # The same spaces, in the one spelling that llguidance knows.
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens([_END_OF_GRAMMAR])
    return tokenizer
