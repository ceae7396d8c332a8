"""Tells the user which dialect a load will find in the artifact's chat template."""

import contextlib
from pathlib import Path

from model_formats.text.chat_template import ChatTemplate
from model_formats.text.dialects.detection import probes, recognise
from service_core.errors import ServiceError
from service_core.processes.bounded import call_bounded
from service_core.textfiles import read_json

_RENDERING_SECONDS = 5


def dialect_notes(tokenizer_folder: Path) -> list[str]:
    path = tokenizer_folder / "tokenizer_config.json"
    config = read_json(path) if path.exists() else {}
    if (template := ChatTemplate.find(tokenizer_folder, config)) is None:
        return []

    def render_all() -> dict[str, str]:
        rendered = {}
        for name, probe in probes(template).items():
            with contextlib.suppress(ServiceError):
                rendered[name] = template.render(*probe)
        return rendered

    has_tools = bool(probes(template))
    rendered = call_bounded(render_all, dict[str, str], _RENDERING_SECONDS) if has_tools else None
    dialect = recognise(template, config.get("response_template"), rendered or {}).dialect
    notes = [f"The dialect of tool calls and reasoning is {dialect.name}."] if dialect else []
    if has_tools and not (dialect and dialect.opening):
        notes.append("The chat template's tool calls are in no known dialect. The load option `dialect` can name one.")
    return notes
