"""vLLM's names for what the runtime has under its own."""

from runtime_service.api.http.calls import Json, put
from runtime_service.api.http.fields import invalid, refuse_unknown

_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
# The choice of a backend has no effect, since there is one.
FIELDS = {"structured_outputs", "guided_decoding_backend", *(f"guided_{name}" for name in _GUIDES)}
CHAT_FIELDS = {*_TEMPLATE_SWITCHES, "thinking_token_budget"}


def rename(fields: Json) -> None:
    outputs = fields.get("structured_outputs", {})
    if not isinstance(outputs, dict):
        raise invalid('structured_outputs must be an object, such as {"regex": "[0-9]+"}.')
    refuse_unknown("structured_outputs", outputs, (*_GUIDES, "json_object"))
    for theirs, own in _GUIDES.items():
        put(fields, own, fields.get(f"guided_{theirs}"), f"guided_{theirs}")
        put(fields, own, outputs.get(theirs), f"structured_outputs.{theirs}")
    if outputs.get("json_object"):
        put(fields, "json_schema", {"type": "object"}, "structured_outputs.json_object")
    if (budget := fields.get("thinking_token_budget")) != -1:
        put(fields, "max_reasoning_tokens", budget, "thinking_token_budget")
    for name in fields.keys() & _TEMPLATE_SWITCHES:
        if not isinstance(fields[name], bool):
            raise invalid(f"{name} must be true or false.")
        if isinstance(variables := fields.setdefault("chat_template_kwargs", {}), dict):
            put(variables, name, fields[name], f"chat_template_kwargs.{name}")
