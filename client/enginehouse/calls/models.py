"""RuntimeService: the served models."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import grpc

from enginehouse.calls.base import Connections, Labels, numbered
from enginehouse.chats import Messages, chat_fields
from enginehouse.decoding import decode
from enginehouse.encoding import fill, image_files
from enginehouse.errors import Error, invalid
from enginehouse.resuming import Patience
from enginehouse.v1.runtime_pb2 import WatchModelRequest
from enginehouse.values import Artifact, Model, ModelVersion, WatchModelResponse


class ModelCalls(Connections):
    async def load(
        self, /, name: str, artifact: str | Artifact | None = None, *, adapters: str | None = None, **options: Any
    ) -> Model:
        """Serve an artifact (by default, the one called `name`), replacing what `name` served.

        Options are the fields of `LoadOptions`. Without any, a served model keeps its own; any replace them all.
        With `traffic`, from 0 to 1, it becomes a canary. `labels` are added to the model's.
        """
        reference = artifact.reference if isinstance(artifact, Artifact) else artifact
        response = await self._runtime.call("LoadModel", name=name, artifact=reference, adapters=adapters, **options)
        return decode(Model, response.model)

    async def update_model(self, /, name: str, *, reset: Sequence[str] = (), **options: Any) -> Model:
        """Change these load options or `labels`, and keep the others. Those in `reset` return to their defaults."""
        return decode(Model, (await self._runtime.call("UpdateModel", name=name, reset=reset, **options)).model)

    async def promote(self, name: str, *, adapters: str | None = None) -> Model:
        """Give all the traffic to the model's canary."""
        return decode(Model, (await self._runtime.call("PromoteCanary", name=name, adapters=adapters)).model)

    async def cancel_canary(self, name: str) -> Model:
        return decode(Model, (await self._runtime.call("CancelCanary", name=name)).model)

    async def list_model_versions(self, name: str) -> list[ModelVersion]:
        """The present one, then the earlier ones that are kept."""
        response = await self._runtime.call("ListModelVersions", name=name)
        return [decode(ModelVersion, version) for version in response.versions]

    async def watch_model(self, name: str) -> AsyncGenerator[WatchModelResponse, None]:
        """Yield the state of the model and of its replicas, now and at each change, until it is unloaded."""
        request, patience, count = fill(WatchModelRequest(), {"name": name}), Patience(self._transport), 0
        while True:
            try:
                async with aclosing(self._runtime.stream("WatchModel", request)) as updates:
                    async for update in updates:
                        patience.note(count := count + 1)
                        yield decode(WatchModelResponse, update)
                return
            except Error as error:
                # The replica that answers may be among those that restart.
                if not count or error.code is not grpc.StatusCode.UNAVAILABLE or not await patience.pause():
                    raise

    async def rollback(self, name: str, *, adapters: str | None = None, version: int | None = None) -> Model:
        """Serve the artifact that the last swap replaced, or that of `version`, with the options that it had."""
        if version is not None:
            found = numbered(await self.list_model_versions(name), version, name)
            return await self.load(name, found.artifact, adapters=adapters, options=found.options)
        model = await self.get_model(name)
        if not model.previous_artifact:
            message = f"Model {name!r} has never been swapped, so there is nothing to roll back to."
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "NO_PREVIOUS_ARTIFACT", message)
        return await self.load(name, model.previous_artifact, adapters=adapters, options=model.previous_options)

    async def unload(self, name: str, *, adapters: str | None = None) -> int:
        """Returns how many adapters are kept for the next load of `name`; `adapters="drop"` keeps none."""
        return int((await self._runtime.call("UnloadModel", name=name, adapters=adapters)).kept_adapters)

    async def sleep(self, name: str) -> Model:
        """Have the model give back its device's memory, on the replica that answers. A request wakes it."""
        return decode(Model, (await self._runtime.call("SleepModel", name=name)).model)

    async def wake(self, name: str) -> Model:
        return decode(Model, (await self._runtime.call("WakeModel", name=name)).model)

    async def get_model(self, name: str) -> Model:
        return decode(Model, (await self._runtime.call("GetModel", name=name)).model)

    async def list_models(self, *, include_unloaded: bool = False, labels: Labels = None) -> list[Model]:
        models = await self._runtime.pages("ListModels", "models", include_unloaded=include_unloaded, labels=labels)
        return [decode(Model, model) for model in models]

    async def tokenize(
        self,
        model: str,
        text: str | None = None,
        *,
        messages: Messages | None = None,
        images: Any = (),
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
            "Tokenize",
            model=model,
            text=text,
            chat=chat,
            images=image_files(images),
            add_special_tokens=add_special_tokens,
        )
        return list(response.token_ids)
