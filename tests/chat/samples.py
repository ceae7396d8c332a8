"""Tools, random replies that use them, and the ways to read a reply."""

import json

from model_formats.text.dialects.form import Function, ReplyForm
from model_formats.text.dialects.parser import ReplyParser
from runtime_service.chat.conversation import Chat, ChatMessage, Tool, ToolCall
from runtime_service.chat.templating import template_input
from tests.chat.templates import PLAIN_MARKS, SPECIAL_MARKS

_POINT = {"type": "object", "properties": {"label": {"type": "string"}, "x": {"type": "number"}}, "required": ["label"]}
SCHEMAS = {
    "write": {
        "type": "object",
        "properties": {
            "body": {"type": "string"},
            "count": {"type": "integer"},
            "force": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
        },
        "required": ["body"],
        "$defs": {"point": _POINT},
    },
    "write.all": {"type": "object", "properties": {}},
}
TOOLS = tuple(Tool(name, "Writes.", json.dumps(schema)) for name, schema in SCHEMAS.items())
_WORDS = ['"', "\\", '\\"', "\n", "\t", " ", "{", "}", "[", "]", ",", ":", "<", "12", "true", "é", "東京", "🙂", "word"]
_MARKS = [*SPECIAL_MARKS, *PLAIN_MARKS, "<parameter=body>", "</function>", "<arg_key>", "```", '{"name": "']
_QUESTION = ChatMessage("user", "Go on.")


def form_for(dialect, tools=TOOLS, **fields):
    return ReplyForm(
        dialect=dialect, functions=tuple(Function(t.name, t.parameters, t.strict) for t in tools), **fields
    )


def random_reply(rng, dialect, with_marks=True):
    # A raw string cannot hold the very text that ends it.
    ends = [dialect.value_close.lstrip() + each for each in (dialect.key_open, dialect.after_arguments[0])]
    ends = [dialect.quote + each for each in ",}]"] if dialect.quote else ends if dialect.value_close else []

    def string():
        text = "".join(rng.choices(_WORDS + _MARKS * with_marks, k=rng.randrange(8)))
        return string() if any(end in text for end in ends) else text

    def call(number):
        arguments = {
            "body": string(),
            "count": rng.randrange(-99, 99),
            "force": rng.random() < 0.5,
            "note": rng.choice([None, string()]),
            "points": [{"label": string(), "x": rng.randrange(99) / 4} for _ in range(rng.randrange(3))],
        }
        arguments = {key: value for key, value in arguments.items() if key == "body" or rng.random() < 0.6}
        name, arguments = ("write", arguments) if rng.random() < 0.85 else ("write.all", {})
        return ToolCall(id=f"call_{number}", name=name, arguments=json.dumps(arguments, ensure_ascii=False))

    def prose():
        return "a" + "".join(rng.choices(_WORDS, k=rng.randrange(6))) + "z"

    calls = tuple(map(call, range(rng.randrange(4 if dialect.parallel else 2))))
    text = "" if calls and (dialect.name == "llama3" or rng.random() < 0.5) else prose()
    reasons = dialect.reasoning_open and rng.random() < 0.6 and not (dialect.answer_open and text and calls)
    return ChatMessage("assistant", text, reasoning=prose() if reasons else "", tool_calls=calls)


def written(template, chat_format, reply):
    """What a model that follows the template would write."""
    prompt = template.render(*template_input(Chat((_QUESTION,), tools=TOOLS), chat_format))
    whole = template.render(
        *template_input(Chat((_QUESTION, reply), '{"add_generation_prompt": false}', TOOLS), chat_format)
    )
    assert whole.startswith(prompt)
    return whole[len(prompt) :].removesuffix("</s>")


def cut(rng, text):
    longest, start = rng.choice([1, 3, 12, 1000]), 0
    while start < len(text):
        yield text[start : (start := start + rng.randint(1, longest))]


def parsed(form, pieces, cut_off=False):
    parser = ReplyParser(form)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut_off)
    calls = [(call.name, json.loads("".join(call.arguments))) for call in parser.calls if call.complete]
    return "".join(parser.reasoning), "".join(parser.text), calls


def parts(reply):
    return reply.reasoning, reply.content, [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
