"""Chat templates, rendered as transformers' `apply_chat_template` renders them."""

import functools
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.textfiles import read_json, read_text


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @classmethod
    def find(cls, folder: Path, config: dict[str, Any]) -> "ChatTemplate | None":
        file, token_map = folder / "chat_template.jinja", folder / "special_tokens_map.json"
        source = read_text(file) if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        if isinstance(source, dict):
            source = source.get("default")
        if not source:
            return None
        named = (read_json(token_map) if token_map.exists() else {}) | config
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(source, tokens)

    def render(self, messages: list[dict[str, str]]) -> str:
        """The conversation, up to where the assistant's answer begins."""
        template = self._compiled
        try:
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self._special_tokens
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise InvalidArgument("CHAT_REFUSED", f"The model's chat template refuses this chat: {error}") from None

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        # A template comes with a checkpoint, so it is untrusted.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            return environment.from_string(self._source)
        except jinja2.TemplateError as error:
            raise FailedPrecondition(
                "CHAT_TEMPLATE_BROKEN", f"The model's chat template does not compile ({error}). Send text instead."
            ) from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
