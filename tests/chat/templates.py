"""A small chat template for each dialect, written apart from their table, and a tokenizer with their marks."""

import json

from model_formats.text.chat_template import ChatTemplate
from model_formats.text.dialects.detection import probes, recognise
from service_core.errors import ServiceError

_RAW = "{{ value if value is string else value | tojson }}"
_BARE = (
    '{% macro bare(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for key, value in v | dictsort %}{{ key }}:{{ bare(value) }}{{ "" if loop.last else "," }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for item in v %}{{ bare(item) }}{{ "" if loop.last else "," }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _template(call, thought=None, first="", between="", last="", text="TEXT", macros=""):
    """NAME, JSON, ARGUMENTS, VALUE, THOUGHT and TEXT stand for the parts of a message."""
    source = (
        macros + "{% if tools %}<|start|>tools\n{{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        + (f"{{% if m.reasoning_content %}}{thought}{{% endif %}}" if thought else "")
        + f"{{% if m.content %}}{text}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{first}{{% for c in m.tool_calls %}}{{% if not loop.first %}}{between}{{% endif %}}"
        + f"{call}{{% endfor %}}{last}{{% endif %}}</s>{{% endfor %}}"
        + "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    for word, meaning in {
        "NAME": "{{ c.function.name }}",
        "JSON": "{{ c.function.arguments | tojson }}",
        "ARGUMENTS": "{% for key, value in c.function.arguments.items() %}",
        "VALUE": _RAW,
        "THOUGHT": "{{ m.reasoning_content }}",
        "TEXT": "{{ m.content }}",
        "\n": "{{ '\\n' }}",
    }.items():
        source = source.replace(word, meaning)
    return source


def _wide(words):
    return "<\uff5c" + "\u2581".join(words.split()) + "\uff5c>"


def _dsml(section):
    call = (
        '<%invoke name="NAME">\nARGUMENTS<%parameter name="{{ key }}" string="{{ (value is string) | tojson }}">VALUE'
        "</%parameter>\n{% endfor %}</%invoke>\n"
    )
    source = _template(call, _THINK, f"\n\n<%{section}>\n", "", f"</%{section}>")
    return source.replace("<%", "<\uff5cDSML\uff5c").replace("</%", "</\uff5cDSML\uff5c")


_THINK = "<think>\nTHOUGHT\n</think>\n\n"
_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = (
    _wide(f"tool {words}") for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
TEMPLATES = {
    "hermes": _template('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', between="\n"),
    "hermes+think": _template('\n<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', _THINK),
    "qwen-xml+think": _template(
        "<tool_call>\n<function=NAME>\nARGUMENTS<parameter={{ key }}>\nVALUE\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>\n",
        _THINK,
    ),
    "glm+think": _template(
        "\n<tool_call>NAME\nARGUMENTS<arg_key>{{ key }}</arg_key>\n<arg_value>VALUE</arg_value>\n{% endfor %}"
        "</tool_call>",
        "\n<think>THOUGHT</think>\n",
    ),
    "glm-4.7+think": _template(
        "<tool_call>NAMEARGUMENTS<arg_key>{{ key }}</arg_key><arg_value>VALUE</arg_value>{% endfor %}</tool_call>",
        "<think>THOUGHT</think>",
    ),
    "mistral": _template("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON"),
    "mistral+think": _template("[TOOL_CALLS]NAME[ARGS]JSON", "[THINK]THOUGHT[/THINK]"),
    "mistral-v3": _template(
        '{"name": "NAME", "arguments": JSON, "id": "{{ c.id }}"}', None, "[TOOL_CALLS][", ", ", "]"
    ),
    "deepseek+think": _template(
        f"{_CALL}NAME{_SEP}{{{{ '' + c.function.arguments }}}}{_CALL_END}", _THINK, _CALLS, "", _CALLS_END
    ),
    "deepseek-r1+think": _template(
        f"{_CALL}function{_SEP}NAME\n```json\nJSON\n```{_CALL_END}", _THINK, _CALLS, "\n", _CALLS_END
    ),
    "deepseek-v3.2+think": _dsml("function_calls"),
    "deepseek-v4+think": _dsml("tool_calls"),
    "gemma4": _template(
        "<|tool_call>call:NAME{{ bare(c.function.arguments) }}<tool_call|>",
        "<|channel>thought\nTHOUGHT\n<channel|>",
        macros=_BARE,
    ),
    "harmony": _template(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON",
        "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        text="{% if m.tool_calls %}<|channel|>commentary<|message|>TEXT<|end|><|start|>assistant"
        "{% else %}<|channel|>final<|message|>TEXT{% endif %}",
    ),
    "llama3": _template('{"name": "NAME", "parameters": JSON}'),
}
SPECIAL_MARKS = [
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "</tool_call>"),
]
# Added tokens that are not special.
PLAIN_MARKS = [
    "<tool_call>",
    "<think>",
    "</think>",
    "</parameter>",
    "</arg_value>",
    _CALLS,
    _SEP,
    _CALL_END,
    _CALLS_END,
]


def found_format(template, wanted="auto", response_template=None):
    rendered = {}
    for name, probe in probes(template, wanted).items():
        try:
            rendered[name] = template.render(*probe)
        except ServiceError:
            continue
    return recognise(template, response_template, rendered, wanted)


def template_of(name):
    return ChatTemplate(TEMPLATES[name], {})


def add_marks(folder, source):
    """Gives the tokenizer in `folder` every mark as a token, and that template."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL_MARKS)
    tokenizer.add_tokens(PLAIN_MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": source}))
