"""The dialects, as data."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from service_core.errors import InvalidArgument

# Stands for a call's id in a mark.
ID = "{id}"
THINK = "think"
Spellings = tuple[str, ...]


class Dialect(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Calls are written `opening before_first CALL (between CALL)* closing`. Without `closing`, each has its opening.

    A CALL is `before_name NAME after_name ARGUMENTS after_arguments`.
    """

    name: str
    opening: Spellings = ()
    before_first: Spellings = ("",)
    before_name: str = ""
    after_name: Spellings = ("",)
    after_arguments: Spellings = ("",)
    between: Spellings = ("",)
    closing: str = ""
    # json  an object
    # tags  `key_open KEY key_close VALUE value_close` for each argument; a string is raw, any other value JSON
    # bare  JSON whose keys have no quotes, and whose strings are raw between two of `quote`
    arguments: Literal["json", "tags", "bare"] = "json"
    key_open: str = ""
    key_close: str = ""
    # If there is one, it stands for `key_close` before any value but a string.
    json_key_close: str = ""
    value_close: str = ""
    quote: str = ""
    parallel: bool = True
    # An opening counts only where the answer would begin.
    leads: bool = False
    # The template takes only ids of this many letters and digits.
    id_length: int = 0
    # Both are empty for a model that does not reason.
    reasoning_open: str = "<think>"
    reasoning_close: str = "</think>"
    # Headers, if text has them: of the answer, and of a remark before a call, which ends as reasoning does.
    answer_open: Spellings = ()
    remark_open: str = ""

    @property
    def marks(self) -> str:
        """All of them, in one text."""
        values = (each if isinstance(each, tuple) else (each,) for each in msgspec.structs.astuple(self))
        return " ".join(text for spellings in values for text in spellings if isinstance(text, str))


_HERMES = Dialect(
    name="hermes",
    opening=("<tool_call>",),
    before_first=("\n", ""),
    before_name='{"name": "',
    after_name=('", "arguments": ',),
    after_arguments=("}\n</tool_call>", "}</tool_call>"),
)
_GLM = Dialect(
    name="glm",
    opening=("<tool_call>",),
    after_name=("\n",),
    arguments="tags",
    key_open="<arg_key>",
    key_close="</arg_key>\n<arg_value>",
    value_close="</arg_value>\n",
    after_arguments=("</tool_call>",),
)
_MISTRAL = Dialect(
    name="mistral",
    opening=("[TOOL_CALLS]",),
    after_name=("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
    id_length=9,
    reasoning_open="[THINK]",
    reasoning_close="[/THINK]",
)


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_DEEPSEEK = Dialect(
    name="deepseek",
    opening=(_deepseek("tool calls begin"),),
    before_name=_deepseek("tool call begin"),
    after_name=(_deepseek("tool sep"),),
    after_arguments=(_deepseek("tool call end"),),
    closing=_deepseek("tool calls end"),
)


def _dsml(name: str, section: str) -> Dialect:
    tag = "\uff5cDSML\uff5c"
    return Dialect(
        name=name,
        opening=(f"<{tag}{section}>",),
        before_first=("\n",),
        before_name=f'<{tag}invoke name="',
        after_name=('">\n',),
        arguments="tags",
        key_open=f'<{tag}parameter name="',
        key_close='" string="true">',
        json_key_close='" string="false">',
        value_close=f"</{tag}parameter>\n",
        after_arguments=(f"</{tag}invoke>\n",),
        closing=f"</{tag}{section}>",
    )


_ALL = (
    _HERMES,
    Dialect(
        name="qwen-xml",
        opening=("<tool_call>",),
        before_name="\n<function=",
        after_name=(">\n",),
        arguments="tags",
        key_open="<parameter=",
        key_close=">\n",
        value_close="\n</parameter>\n",
        after_arguments=("</function>\n</tool_call>",),
    ),
    _GLM,
    replace(_GLM, name="glm-4.7", after_name=("",), key_close="</arg_key><arg_value>", value_close="</arg_value>"),
    _MISTRAL,
    replace(
        _MISTRAL,
        name="mistral-v3",
        before_first=("[", " ["),
        before_name='{"name": "',
        after_name=('", "arguments": ',),
        after_arguments=("}", f', "id": "{ID}"}}'),
        between=(", ",),
        closing="]",
    ),
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="deepseek-r1",
        before_name=f"{_DEEPSEEK.before_name}function{_DEEPSEEK.after_name[0]}",
        after_name=("\n```json\n",),
        after_arguments=(f"\n```{_DEEPSEEK.after_arguments[0]}",),
        between=("\n",),
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    Dialect(
        name="gemma4",
        opening=("<|tool_call>",),
        before_name="call:",
        after_name=("{",),
        arguments="bare",
        quote='<|"|>',
        after_arguments=("<tool_call|>",),
        reasoning_open="<|channel>thought",
        reasoning_close="<channel|>",
    ),
    Dialect(
        name="harmony",
        opening=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", "to=functions."),
        after_name=tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
        ),
        parallel=False,
        leads=True,
        reasoning_open="<|channel|>analysis<|message|>",
        reasoning_close="<|end|><|start|>assistant",
        answer_open=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        remark_open="<|channel|>commentary<|message|>",
    ),
    Dialect(
        name="llama3",
        opening=tuple(
            tag + head
            for tag in ("", "<|python_tag|>")
            for head in ('{"name": "', '{"type": "function", "name": "', '{"name":"', '{"type":"function","name":"')
        ),
        after_name=('", "parameters": ', '","parameters":'),
        after_arguments=("}",),
        parallel=False,
        leads=True,
    ),
)
DIALECTS = {dialect.name: dialect for dialect in _ALL}
# For a model that reasons and calls nothing.
REASONING_ONLY = Dialect(name=THINK)
# Every model of these has its reasoning marks. The others say so with `+think`.
_ALWAYS_REASON = ("harmony", "gemma4", THINK)


def with_reasoning(dialect: Dialect, reasons: bool) -> Dialect:
    if dialect.name in _ALWAYS_REASON:
        return dialect
    if reasons:
        return replace(dialect, name=f"{dialect.name}+{THINK}")
    return replace(dialect, reasoning_open="", reasoning_close="")


def named(name: str) -> Dialect | None:
    """As the load option spells it."""
    if name in ("none", THINK):
        return REASONING_ONLY if name == THINK else None
    if (base := name.removesuffix(f"+{THINK}")) not in DIALECTS:
        raise InvalidArgument(
            "INVALID_FIELD",
            f"dialect cannot be {name[:80]!r}: choose from auto, none, {THINK}, {', '.join(DIALECTS)}, and add "
            f"+{THINK} for a model that also reasons.",
        )
    return with_reasoning(DIALECTS[base], base != name)
