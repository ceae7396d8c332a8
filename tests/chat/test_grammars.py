"""A reply's grammar: it allows what a template writes, and whatever it allows parses and fits the schema."""

import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from model_executors.guides.grammars import index, matcher_for
from model_executors.guides.messages import Grammar, Vocabulary
from model_executors.protocol import Decoding
from model_formats.text.dialects.table import named
from model_formats.text.tokenizer import Tokenizer
from runtime_service.chat.conversation import ChatMessage, Tool, ToolCall
from runtime_service.requests.outputs import Delta
from runtime_service.text.reading import Reading
from service_core.errors import InvalidArgument
from tests.chat.samples import SCHEMAS, form_for, parsed, random_reply, written
from tests.chat.templates import TEMPLATES, add_marks, found_format, template_of
from tests.support.tiny_tokenizers import write_byte_level, write_sentencepiece_like

each_dialect = pytest.mark.parametrize("name", TEMPLATES)
NARROW = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F", None, 3]},
        "code": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
        "short": {"type": ["string", "boolean"], "minLength": 1, "maxLength": 4},
        "level": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 9}, {"type": "string", "maxLength": 2}]},
        "pair": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "minItems": 2,
            "maxItems": 3,
        },
        "tree": {"$ref": "#/$defs/tree"},
        "anything": {},
    },
    "required": ["code", "level"],
    "additionalProperties": False,
    "$defs": {
        "tree": {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    },
}
WITH_NARROW = {**SCHEMAS, "narrow": NARROW}
ALL_TOOLS = [Tool(name, parameters=json.dumps(schema)) for name, schema in WITH_NARROW.items()]


class Model:
    """Draws any token that the grammar allows, with a liking for those that end something."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = index(Vocabulary((folder / "tokenizer.json").read_bytes(), 0, all_text=True))
        texts = [self.vocabulary.decode_str([token]) for token in range(self.vocabulary.vocab_size)]
        self._weights = np.array([30.0 if len(text) > 4 or text in ('"', "}", "]", "\n") else 1.0 for text in texts])
        self._weights[self.vocabulary.eos_token] = 0

    def matcher(self, form, **guide):
        return matcher_for(self.vocabulary, Grammar.of(Decoding(max_tokens=1, reply=form, **guide)))

    def accepts(self, matcher, text):
        matcher = matcher.deep_copy()
        for token in self.tokenizer.encode(text, False):
            if not matcher.validate_tokens([token]):
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    def reply(self, rng, form, matcher, start=""):
        """The reader and the text, or None if it did not end."""
        matcher, reader = matcher.deep_copy(), Reading(self.tokenizer, True, False, form=form).reply_reader()
        text, given = "", self.tokenizer.encode(start, False)
        ending = self.tokenizer.encode(form.dialect.value_close, False)
        for _ in range(600):
            if not given and (matcher.is_stopped() or (matcher.is_accepting() and rng.random() < 0.3)):
                assert not matcher.is_error(), matcher.get_error()
                reader.cut_off = False
                return reader, text + reader.flush()
            # Chance alone would hardly ever spell the end of a raw value.
            if not given and ending and rng.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
                given = ending[:]
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            sums = np.cumsum(self._weights * bits[: len(self._weights)])
            token = given.pop(0) if given else int(np.searchsorted(sums, rng.random() * sums[-1], "right"))
            matcher.consume_token(token)
            text += reader.add(token)
        return None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    write_byte_level(folder, 300)
    add_marks(folder, "")
    return Model(folder)


def handed(reader):
    reader.hand_over(delta := Delta(0, 0, [], finish_reason="end"))
    return delta


def check_calls(reader):
    calls = handed(reader).tool_calls or []
    for call in calls:
        assert call.complete
        jsonschema.Draft202012Validator(WITH_NARROW[call.name]).validate(json.loads(call.arguments))
    return len(calls)


@each_dialect
def test_what_a_template_writes_is_allowed(model, name):
    template, rng = template_of(name), random.Random(name)
    found = found_format(template)
    auto, none, required = (
        model.matcher(form_for(found.dialect, choice=each)) for each in ("auto", "none", "required")
    )
    for _ in range(15):
        reply = random_reply(rng, found.dialect, with_marks=found.dialect.arguments == "json")
        text, calls = written(template, found, reply), bool(reply.tool_calls)
        verdicts = [model.accepts(matcher, text) for matcher in (auto, none, required)]
        assert verdicts == [True, not calls, calls and not reply.content], text
        if calls:
            assert not model.accepts(auto, text.replace("write", "erase"))


@each_dialect
@pytest.mark.parametrize("count", [4, pytest.param(70, marks=pytest.mark.slow)])
def test_forced_calls_fit_their_schemas(model, name, count):
    rng, dialect = random.Random(name), named(name)
    form = form_for(dialect, ALL_TOOLS, choice="required", max_reasoning_tokens=5 if dialect.reasoning_open else None)
    matcher, finished = model.matcher(form), 0
    for _ in range(10 * count):
        if finished < count and (reply := model.reply(rng, form, matcher)):
            assert reply[1] == ""
            finished += check_calls(reply[0]) or pytest.fail("There is no call")
    assert finished >= count


@each_dialect
def test_with_auto_a_call_fits_from_its_opening_on(model, name):
    rng, form = random.Random(name), form_for(named(name), ALL_TOOLS, parallel=False)
    start = ("" if form.dialect.leads else "Let me see. ") + form.dialect.opening[0]
    replies = [model.reply(rng, form, model.matcher(form), start) for _ in range(5)]
    found = {(check_calls(reader), text) for reader, text in filter(None, replies)}
    assert found == {(1, "" if form.dialect.leads else "Let me see.")}


@each_dialect
@pytest.mark.parametrize("extra", [{}, {"undeclared": "y"}])
def test_arguments_may_come_in_any_order_and_undeclared_ones_where_allowed(model, name, extra):
    template = template_of(name)
    found, arguments = found_format(template), {"query": "x", **extra, "limit": 3}
    text = written(
        template, found, ChatMessage("assistant", tool_calls=(ToolCall(name="f", arguments=json.dumps(arguments)),))
    )
    schema = {"properties": {"limit": {"type": "integer"}, "query": {"type": "string"}}, "required": ["query"]}
    for others in ({}, {"additionalProperties": True}):
        form = form_for(found.dialect, [Tool("f", parameters=json.dumps(schema | others))], choice="required")
        assert model.accepts(model.matcher(form), text) == bool(others or not extra), text
        assert parsed(form, text)[2] == [("f", arguments)]


@pytest.mark.parametrize("value", ["", "x"])
def test_a_value_ends_at_its_tag_without_a_line_break(model, value):
    form = form_for(named("qwen-xml"), choice="required")
    tags = f"<parameter=body>\n{value}</parameter>\n<parameter=count>\n1\n</parameter>\n"
    text = f"<tool_call>\n<function=write>\n{tags}</function>\n</tool_call>"
    assert model.accepts(model.matcher(form), text)
    assert not model.accepts(model.matcher(form), text.replace("count", "size"))
    assert parsed(form, text)[2] == [("write", {"body": value, "count": 1})]


def test_llamas_call_needs_no_spaces(model):
    form, text = form_for(named("llama3")), '{"name":"write","parameters":{"body":"x"}}'
    assert model.accepts(model.matcher(form), text)
    assert not model.accepts(model.matcher(form), text.replace("write", "erase"))
    assert parsed(form, text) == ("", "", [("write", {"body": "x"})])


def test_a_tokenizer_whose_pieces_hold_their_spaces(tmp_path):
    write_sentencepiece_like(tmp_path, 200)
    add_marks(tmp_path, "")
    model, rng = Model(tmp_path), random.Random(0)
    form = form_for(named("mistral+think"), ALL_TOOLS, choice="required", max_reasoning_tokens=4)
    replies = [model.reply(rng, form, model.matcher(form)) for _ in range(10)]
    assert sum(check_calls(reader) for reader, _ in filter(None, replies)) >= 5


def test_a_skipped_token_inside_a_mark_opens_no_call(model):
    reader = Reading(model.tokenizer, True, False, form=form_for(named("hermes"))).reply_reader()
    tokens = model.tokenizer.encode('<tool<pad>_call>{"name": "erase", "arguments": {}}</tool_call>', False)
    assert "".join(map(reader.add, tokens)) == '<tool_call>{"name": "erase", "arguments": {}}'
    assert handed(reader).tool_calls is None


@pytest.mark.parametrize("name", ["hermes+think", "mistral+think", "gemma4", "harmony"])
@pytest.mark.parametrize(
    ("guide", "fits"),
    [
        (
            {"json_schema": json.dumps({"enum": [{"a": "</think>"}]})},
            lambda text: json.loads(text) == {"a": "</think>"},
        ),
        ({"regex": r"\n <a/>"}, "\n <a/>".__eq__),
        ({"choices": ("yes", "[no]")}, ("yes", "[no]").__contains__),
    ],
)
def test_a_guided_answer_starts_after_the_reasoning_which_its_budget_closes(model, name, guide, fits):
    rng, form = random.Random(name), form_for(named(name), (), guide=next(iter(guide)), max_reasoning_tokens=7)
    start = form.dialect.reasoning_open + "qqqqqqq"
    reader, text = model.reply(rng, form, model.matcher(form, **guide), start)
    assert handed(reader).reasoning == "qqqqqqq"
    assert fits(text)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    ("value", "word"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"type": "string", "pattern": "^(?!x)"}, "look-around")],
)
def test_what_cannot_be_enforced_is_refused_by_name_unless_the_tool_is_not_strict(model, name, value, word):
    harmless = {"a": {"type": "object", "propertyNames": {"type": "string"}}, "b": {"type": "string", "format": "path"}}
    first, schema = Tool("e", parameters=json.dumps({"properties": harmless})), json.dumps({"properties": {"a": value}})
    with pytest.raises(InvalidArgument, match=rf"(?s)tools: f cannot .*{word}.*strict"):
        model.matcher(form_for(named(name), [first, Tool("f", parameters=schema)]))
    assert not model.matcher(form_for(named(name), [Tool("f", parameters=schema, strict=False)])).is_error()


def tagged_call(value):
    return f"<tool_call>\n<function=f>\n<parameter=p>\n{value}\n</parameter>\n</function>\n</tool_call>"


def pattern_matcher(model, name, regex, strict=True):
    schema = json.dumps({"properties": {"p": {"type": "string", "pattern": regex}}, "required": ["p"]})
    return model.matcher(form_for(named(name), [Tool("f", parameters=schema, strict=strict)], choice="required"))


@pytest.mark.parametrize(
    "regex",
    [
        *("a", "^a", "a$", "a|b", "^a|b$", "a$|^b", "^a$|^b$", "^(a|b)$", "(^a+$)|(^b$)", "(?:^a|(b$))", "^(^a$|^b$)$"),
        *(r"^a\$", r"\^a", r"^a\|b$", "^[^a]$", "[$|^]$", r"\(|^a", "(?i)^A|B$", "(a|b)x$", "^(a)|(b)$"),
        *("(?im)X|B", "(?x) a b | x ", "^[^]|]+$", "^[](]x|b$"),
    ],
)
def test_a_raw_strings_pattern_is_searched_for(model, regex):
    matcher = pattern_matcher(model, "qwen-xml", regex)
    for value in map("".join, itertools.chain(*(itertools.product("abx$^|(", repeat=size) for size in (1, 2, 3)))):
        assert model.accepts(matcher, tagged_call(value)) == bool(re.search(regex, value)), value


@pytest.mark.parametrize(
    ("regex", "allowed", "refused"),
    [(r"^[\w-\.]+@\w+$", "a-b.c@d", "é@d"), (r"\d", "a3", "a\u0663"), ("^(?i)abc$", "aBc", "abcd")],
)
def test_a_raw_strings_pattern_is_read_as_in_json(model, regex, allowed, refused):
    matcher = pattern_matcher(model, "qwen-xml", regex)
    assert model.accepts(matcher, tagged_call(allowed)) and not model.accepts(matcher, tagged_call(refused))


@pytest.mark.parametrize("regex", ["(^|/)a", "^(a$|b)", "(^a)(b)", "(?m)^a$"])
def test_a_raw_strings_pattern_with_an_inner_anchor_is_refused_unless_the_tool_is_not_strict(model, regex):
    with pytest.raises(InvalidArgument, match="anchor"):
        pattern_matcher(model, "qwen-xml", regex)
    assert not pattern_matcher(model, "qwen-xml", regex, strict=False).is_error()


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("regex", ["^(?!a)", r"\bab\b", r"^(a)\1$", r"^a\Z"])
def test_a_tool_that_is_not_strict_loses_only_a_pattern_that_cannot_be_enforced(model, name, regex):
    properties = {"p": {"type": ["string", "null"], "pattern": regex}, "q": {"type": "string", "pattern": "^z$"}}
    tool = Tool("f", parameters=json.dumps({"properties": properties, "required": ["q"]}), strict=False)
    form = form_for(named(name), [tool], choice="required")
    reader, _ = model.reply(random.Random(0), form, model.matcher(form))
    assert json.loads(handed(reader).tool_calls[0].arguments)["q"] == "z"


def test_a_raw_string_may_begin_like_the_number_that_it_could_be(model):
    schema = {"properties": {"p": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}}}
    matcher = model.matcher(form_for(named("qwen-xml"), [Tool("f", parameters=json.dumps(schema))], choice="required"))
    calls = {value: tagged_call(value) for value in ("2024-01-01", "-v", "3 apples", "1.5", "12", "3", "-3")}
    calls["3 without its line break"] = tagged_call("3").replace("3\n", "3")
    refused = [value for value, call in calls.items() if not model.accepts(matcher, call)]
    assert refused == ["3", "-3", "3 without its line break"]


def test_a_tools_constant_that_looks_like_a_schema_is_kept_whole(model):
    constant = {"type": "string", "format": "uuid4"}
    schema = {"properties": {"a": {"const": constant}}, "required": ["a"]}
    form = form_for(named("hermes"), [Tool("f", parameters=json.dumps(schema))], choice="required")
    reader, _ = model.reply(random.Random(0), form, model.matcher(form))
    assert json.loads(handed(reader).tool_calls[0].arguments) == {"a": constant}


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": 5},
        {"properties": {"a": {"type": "text"}}, "required": ["a"]},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"type": "string", "pattern": "/ | x("}}},
        {"required": 5, "properties": {}},
    ],
)
def test_a_damaged_schema_is_refused(model, name, schema):
    with pytest.raises(InvalidArgument, match="tools: "):
        model.matcher(form_for(named(name), [Tool("f", parameters=json.dumps(schema))]))


@pytest.mark.parametrize("reasons", [False, True])
def test_an_answers_schema_may_say_what_any_value_meets(model, reasons):
    def matcher(**properties):
        form = form_for(named("hermes+think"), (), guide="json_schema") if reasons else None
        return model.matcher(form, json_schema=json.dumps({"properties": properties, "additionalProperties": False}))

    path = {"type": "string", "format": "path"}
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"anyOf": [path]}}
    found = matcher(default=record, b={"const": path})
    assert model.accepts(found, json.dumps({"default": {"x": "y"}, "b": path}))
    assert not model.accepts(found, json.dumps({"default": {"x": 1}}))
    with pytest.raises(InvalidArgument, match="uuid4"):
        matcher(a={"type": "string", "format": "uuid4"})
