"""RuntimeService: the served models."""

from collections.abc import Iterable, Mapping
from typing import Any

import grpc

from enginehouse.calls.base import Connections
from enginehouse.chats import Messages, chat_fields
from enginehouse.decoding import decode
from enginehouse.errors import Error, invalid
from enginehouse.values import Artifact, Model


class ModelCalls(Connections):
    async def load(
        self, /, name: str, artifact: str | Artifact | None = None, *, adapters: str | None = None, **options: Any
    ) -> Model:
        """Serve an artifact (by default, the one called `name`), replacing what `name` served.

        Options are the fields of `LoadOptions`. Without any, a served model keeps its own; any replace them all.
        """
        reference = artifact.reference if isinstance(artifact, Artifact) else artifact
        response = await self._runtime.call("LoadModel", name=name, artifact=reference, adapters=adapters, **options)
        return decode(Model, response.model)

    async def rollback(self, name: str, *, adapters: str | None = None) -> Model:
        """Serve the artifact that the last swap replaced, with the options that it had."""
        model = await self.get_model(name)
        if not model.previous_artifact:
            message = f"Model {name!r} has never been swapped, so there is nothing to roll back to."
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "NO_PREVIOUS_ARTIFACT", message)
        return await self.load(name, model.previous_artifact, adapters=adapters, options=model.previous_options)

    async def unload(self, name: str, *, adapters: str | None = None) -> int:
        """Returns how many adapters are kept for the next load of `name`; `adapters="drop"` keeps none."""
        return int((await self._runtime.call("UnloadModel", name=name, adapters=adapters)).kept_adapters)

    async def get_model(self, name: str) -> Model:
        return decode(Model, (await self._runtime.call("GetModel", name=name)).model)

    async def list_models(self, *, include_unloaded: bool = False) -> list[Model]:
        models = await self._runtime.pages("ListModels", "models", include_unloaded=include_unloaded)
        return [decode(Model, model) for model in models]

    async def tokenize(
        self,
        model: str,
        text: str | None = None,
        *,
        messages: Messages | None = None,
        template_variables: Mapping[str, Any] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        add_special_tokens: bool | None = None,
    ) -> list[int]:
        """The token ids that a prompt becomes."""
        if (text is None) == (messages is None):
            raise invalid("INVALID_PROMPT", "Give either a text or `messages`.")
        chat = chat_fields(
            {
                "messages": messages,
                "template_variables": template_variables,
                "tools": tools,
                "reasoning_effort": reasoning_effort,
            }
        )
        response = await self._runtime.call(
            "Tokenize", model=model, text=text, chat=chat, add_special_tokens=add_special_tokens
        )
        return list(response.token_ids)
