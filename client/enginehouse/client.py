"""`AsyncClient`, and `Client`, which runs the same coroutines without an event loop."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from enginehouse.calls.builds import AsyncJob
from enginehouse.calls.generation import GenerationCalls
from enginehouse.calls.pooling import PoolingCalls
from enginehouse.calls.refit import RefitCalls
from enginehouse.calls.weights import WeightCalls
from enginehouse.endpoint import FilePath, Tls
from enginehouse.session import AsyncSession
from enginehouse.transports import Blocking, finish, iterate

P = ParamSpec("P")
T = TypeVar("T")


class AsyncClient(RefitCalls, WeightCalls, GenerationCalls, PoolingCalls):
    """The builder and the runtime, for asyncio."""

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _BlockingCalls(AsyncClient):
    _transport = Blocking()


def _plain(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    return functools.wraps(method)(lambda self, /, *args, **kwargs: method(self._calls, *args, **kwargs))


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    return functools.wraps(method)(lambda self, /, *args, **kwargs: finish(method(self._calls, *args, **kwargs)))


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    return functools.wraps(method)(lambda self, /, *args, **kwargs: iterate(method(self._calls, *args, **kwargs)))


class Job:
    """A submitted build."""

    def __init__(self, calls: AsyncJob) -> None:
        self._calls = calls
        self.id = calls.id

    get = _blocking(AsyncJob.get)
    cancel = _blocking(AsyncJob.cancel)
    watch = _iterating(AsyncJob.watch)
    wait = _blocking(AsyncJob.wait)


class Session:
    """Submit and cancel from any thread; read from one. A failed request ends with `summary.error` set."""

    def __init__(self, calls: AsyncSession) -> None:
        self._calls = calls

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __len__ = _plain(AsyncSession.__len__)
    __iter__ = deltas = _iterating(AsyncSession.deltas)
    submit = _plain(AsyncSession.submit)
    submit_message = _plain(AsyncSession.submit_message)
    cancel = _plain(AsyncSession.cancel)
    close = _plain(AsyncSession.close)
    results = _iterating(AsyncSession.results)
    read_messages = _blocking(AsyncSession.read_messages)


class Client:
    """The builder and the runtime. Threads may share one client."""

    def __init__(
        self,
        builder: str | Sequence[str] | None = None,
        runtime: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        tls: Tls | bool | None = None,
        timeout: float | None = None,
        retries: int = 2,
    ) -> None:
        """Takes the arguments of `AsyncClient`."""
        self._calls = _BlockingCalls(builder, runtime, token=token, tls=tls, timeout=timeout, retries=retries)
        self.builder_address = self._calls.builder_address
        self.runtime_address = self._calls.runtime_address

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def build(self, source: FilePath, name: str | None = None, **options: Any) -> Job:
        """Queue a build; see `AsyncClient.build`."""
        return Job(finish(self._calls.build(source, name, **options)))

    def job(self, build_id: str) -> Job:
        """The handle of an earlier build."""
        return Job(self._calls.job(build_id))

    def session(self) -> Session:
        """Open a stream that many requests share, each with its own cancel."""
        return Session(self._calls.session())

    def close(self) -> None:
        """Close the connections, which ends any calls in progress."""
        finish(self._calls.close())

    upload = _blocking(AsyncClient.upload)
    list_builds = _blocking(AsyncClient.list_builds)

    get_artifact = _blocking(AsyncClient.get_artifact)
    list_artifacts = _blocking(AsyncClient.list_artifacts)
    tag = _blocking(AsyncClient.tag)
    label_artifact = _blocking(AsyncClient.label_artifact)
    delete_artifact = _blocking(AsyncClient.delete_artifact)
    collect_garbage = _blocking(AsyncClient.collect_garbage)
    pull = _blocking(AsyncClient.pull)

    load = _blocking(AsyncClient.load)
    update_model = _blocking(AsyncClient.update_model)
    promote = _blocking(AsyncClient.promote)
    cancel_canary = _blocking(AsyncClient.cancel_canary)
    list_model_versions = _blocking(AsyncClient.list_model_versions)
    watch_model = _iterating(AsyncClient.watch_model)
    rollback = _blocking(AsyncClient.rollback)
    refit = _blocking(AsyncClient.refit)
    sleep = _blocking(AsyncClient.sleep)
    wake = _blocking(AsyncClient.wake)
    update_weights = _blocking(AsyncClient.update_weights)
    unload = _blocking(AsyncClient.unload)
    get_model = _blocking(AsyncClient.get_model)
    list_models = _blocking(AsyncClient.list_models)
    tokenize = _blocking(AsyncClient.tokenize)

    generate = _blocking(AsyncClient.generate)
    stream = _iterating(AsyncClient.stream)
    generate_many = _blocking(AsyncClient.generate_many)

    embed = _blocking(AsyncClient.embed)
    rerank = _blocking(AsyncClient.rerank)
    classify = _blocking(AsyncClient.classify)

    put_lora = _blocking(AsyncClient.put_lora)
    put_prompt_table = _blocking(AsyncClient.put_prompt_table)
    get_adapter = _blocking(AsyncClient.get_adapter)
    list_adapters = _blocking(AsyncClient.list_adapters)
    list_adapter_versions = _blocking(AsyncClient.list_adapter_versions)
    rollback_adapter = _blocking(AsyncClient.rollback_adapter)
    delete_adapter = _blocking(AsyncClient.delete_adapter)
