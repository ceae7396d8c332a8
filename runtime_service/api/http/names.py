"""What a body's `model` names: a served model, an alias of one, or an adapter."""

from runtime_service.adapters import registry
from runtime_service.api.http.calls import Json
from runtime_service.api.http.fields import invalid
from runtime_service.models.catalog import Models
from service_core.errors import InvalidArgument
from service_core.rpc.caller import caller
from service_core.store.pools import split_key

_MOST_NAMED = 8


async def resolve(models: Models, model_id: str) -> tuple[str, dict[str, str]]:
    """The model's own name, and the request's field for the kind of adapter, if there is one."""
    name, colon, reference = _in_full(models, model_id).partition(":")
    await models.find(name)
    if not colon:
        return name, {}
    adapter, record, tenant = reference.partition("@")[0], models.pool.records.get(name), caller().tenant
    if record is None or not record.key_of(adapter, tenant):
        record = await models.record(name)
    return name, {registry.find(name, record, adapter, tenant)[1].kind: reference}


def _in_full(models: Models, model_id: str) -> str:
    """A model's own name comes before an alias, and that before an adapter's."""
    records = models.permitted(models.pool.records)
    if not model_id:
        if len(records) != 1:
            raise invalid(f"Give `model`, since {len(records)} models are served.")
        return next(iter(records))
    name, colon, reference = model_id.partition(":")
    if name in records:
        return model_id
    found = [own + colon + reference for own, record in records.items() if name in record.options.aliases]
    adapter, tenant = model_id.partition("@")[0], caller().tenant
    found = found or [f"{own}:{model_id}" for own, record in records.items() if record.key_of(adapter, tenant)]
    if len(found) > 1:
        choices = ", ".join(sorted(found)[:_MOST_NAMED])
        raise InvalidArgument("AMBIGUOUS_MODEL", f"Several models have the name {name!r}. Give one of: {choices}.")
    return found[0] if found else model_id


def listing(models: Models) -> list[Json]:
    cards: dict[str, Json] = {}
    records = models.permitted(models.pool.records)
    for name, record in sorted(records.items()):
        # Load testers open the first id as a tokenizer, and `serve` makes a folder's path an alias.
        for model_id in (*(alias for alias in record.options.aliases if alias not in records), name):
            cards[model_id] = card(models, model_id, name, False)
        for adapter, _ in sorted(map(split_key, record.adapters_of(caller().tenant))):
            cards[f"{name}:{adapter}"] = card(models, f"{name}:{adapter}", name, True)
    return list(cards.values())


def card(models: Models, model_id: str, name: str, is_adapter: bool) -> Json:
    """The last three fields are vLLM's. A model that is still loading has no length yet."""
    instance = models.serving(name)
    return {
        "id": model_id,
        "object": "model",
        "created": 0,
        "owned_by": "enginehouse",
        "root": name,
        "parent": name if is_adapter else None,
        "max_model_len": instance.limits.max_seq_len if instance else None,
    }
