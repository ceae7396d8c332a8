"""One artifact as served with one set of options: its files, its tokenizers and its worker."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from model_executors import BACKENDS
from model_executors.choice import Choice, choose_load_backend
from model_executors.protocol import Decoding, Pooling, Request, Stats
from model_formats.checkpoint.spec_file import read_spec
from model_formats.generation_defaults import read_defaults
from model_formats.pictures.settings import read_pictures
from model_formats.speech import read_speech
from model_formats.text.dialects.detection import ChatFormat
from model_formats.text.framing import read_framing
from model_formats.text.tokenizer import Tokenizer
from runtime_service.chat.forms import find_format
from runtime_service.media import image
from runtime_service.models.gate import Gate
from runtime_service.worker.handle import Worker
from runtime_service.worker.messages import Load
from service_core.errors import FailedPrecondition
from service_core.failure import Failure
from service_core.hardware.machine import this_machine
from service_core.logs import load_phase
from service_core.options.load import LoadOptions
from service_core.processes.children import ForkServer
from service_core.store import Store
from service_core.store.checked_folder import CheckedFolder
from service_core.store.manifest import Artifact

# Requests are numbered from 1.
_TRIAL_ID = 0
# Only the worker reads these.
_WEIGHTS = (".safetensors", ".engine")


class ModelInstance:
    """Made by `fetch`. `worker` exists once `start` has succeeded."""

    worker: Worker

    def __init__(
        self, artifact: Artifact, options: LoadOptions, choice: Choice, root: Path, files: CheckedFolder
    ) -> None:
        self.artifact = artifact
        self.options = options
        self.create_time = datetime.now(timezone.utc)
        self.choice = choice
        self.backend = choice.backend
        self.backend_reason = choice.reason
        # The executor lowers these when it starts.
        self.limits = artifact.manifest.limits
        self.folder = files.folder
        self.scratch = root
        self.spec = read_spec(self.folder / "checkpoint")
        self.defaults = read_defaults(self.folder)
        self.tokenizer = Tokenizer(self.folder / "tokenizer")
        source = self.folder / "tokenizer" / "source"
        self.prompt_tokenizer = Tokenizer(source) if source.exists() else self.tokenizer
        self.framing = read_framing(self.folder / "tokenizer") if self.spec.decoder.pooler else None
        self.speech = read_speech(self.folder / "tokenizer") if self.spec.mel_bins else None
        self.pictures = read_pictures(self.folder / "tokenizer")
        self.chat_format = ChatFormat()
        self.files = files
        self.gate = Gate()
        # Where its weights are while it sleeps. On disk, it has no worker running.
        self.asleep: Literal["host", "disk"] | None = None
        # Whether the worker has weights that the artifact lacks, which stopping it would lose.
        self.unsaved = False
        self._started = False
        # Whether all that the worker read has been checked.
        self._checked = False
        self._users = 0
        self._unused = asyncio.Event()

    @classmethod
    @load_phase("files and tokenizer")
    def fetch(
        cls, store: Store, artifact: Artifact, options: LoadOptions, parent: Path, choice: Choice | None = None
    ) -> "ModelInstance":
        """Blocks while it copies the files that the chosen backend needs, and checks all but the weights."""
        manifest = artifact.manifest
        choice = choice or choose_load_backend(manifest, options, this_machine())
        root = Path(tempfile.mkdtemp(prefix="model-", dir=parent))
        needed = [file for file in manifest.files if BACKENDS[choice.backend].needs(file.path)]
        files = CheckedFolder(store.blobs, needed, root / "artifact")
        try:
            store.blobs.materialize([file for file in needed if not file.path.endswith(_WEIGHTS)], files.folder)
            store.blobs.lay_out([file for file in needed if file.path.endswith(_WEIGHTS)], files.folder)
            return cls(artifact, options, choice, root, files)
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            raise

    @property
    def has_worker(self) -> bool:
        return self._started and self.worker.failure is None

    @property
    def running(self) -> bool:
        """Whether it takes requests, which a sleeper does."""
        return self.asleep is not None or (self._checked and self.has_worker)

    @property
    def stats(self) -> Stats:
        stats = self.worker.stats if self.running and self.has_worker else Stats()
        return replace(stats, waiting=stats.waiting + self.gate.waiting)

    @property
    def beam_width(self) -> int:
        """For a request that sets none and is not streamed."""
        return min(self.defaults.beam_width, self.limits.max_beam_width)

    @property
    def decoder_start_id(self) -> int:
        if self.defaults.decoder_start_id is None:
            raise FailedPrecondition(
                "NO_DECODER_START", "The model names no decoder_start_token_id. Add it to its config, and build again."
            )
        return self.defaults.decoder_start_id

    async def start(self, forks: ForkServer, hang_seconds: float, on_failure: Callable[[Failure], None]) -> None:
        """Every start checks the files again. An executor must read all that it needs of them while it loads."""
        self._checked = self.unsaved = False
        if self.pictures:
            image.forks()
        with load_phase("chat format"):
            self.chat_format = await find_format(self.prompt_tokenizer, self.options.dialect)
        try:
            with load_phase("worker and digests"):
                await self.files.read(lambda: self._start_worker(forks, hang_seconds, on_failure))
        except BaseException:
            await self.stop()
            raise
        self._checked = True

    async def adopt(self, old: "ModelInstance", on_failure: Callable[[Failure], None]) -> None:
        """In place of `start`, once the worker of `old` holds this artifact's weights."""
        if self.pictures:
            image.forks()
        self.chat_format = await find_format(self.prompt_tokenizer, self.options.dialect)
        if failure := old.worker.failure:
            raise failure.error()
        self.worker, self.limits = old.worker, old.limits
        self.worker.on_failure = on_failure
        self._started = self._checked = True
        old._started = old._checked = old.unsaved = False

    async def stop(self) -> None:
        if self._started:
            await self.worker.stop()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A swap or an unload leaves the worker and the files in place until this ends."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def awake(self) -> contextlib.ExitStack:
        """Wake it if need be, and keep it awake until the result is closed. Call this once, inside `in_use`."""
        return await self.gate.enter()

    async def drain(self) -> None:
        while self._users:
            self._unused.clear()
            await self._unused.wait()

    async def remove(self) -> None:
        await self.stop()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)

    async def _start_worker(
        self, forks: ForkServer, hang_seconds: float, on_failure: Callable[[Failure], None]
    ) -> None:
        await self.stop()
        load = Load(
            backend=self.backend,
            folder=str(self.folder),
            # Logits may wait for their reader after this instance has gone.
            scratch=str(self.scratch.parent),
            limits=self.artifact.manifest.limits,
            options=self.options,
            trial=self._trial(),
            sample=self.artifact.verification.sample,
        )
        with load_phase("worker"):
            self.worker = await Worker.start(forks, load, hang_seconds, on_failure)
        self.limits = self.worker.capabilities.limits
        self._started = True

    def _trial(self) -> Request | None:
        if self.spec.decoder.pooler:
            return Request(id=_TRIAL_ID, prompt=[0], pooling=Pooling(lengths=(1,)), decoding=Decoding(max_tokens=1))
        if self.spec.decoder.cross_attention and self.spec.encoder is None:
            return None
        limits = self.artifact.manifest.limits
        decoding = Decoding(max_tokens=min(2, limits.max_output_len, limits.max_seq_len - 1))
        if self.spec.encoder:
            return Request(id=_TRIAL_ID, prompt=[self.decoder_start_id], source=[0], decoding=decoding)
        return Request(id=_TRIAL_ID, prompt=[0], decoding=decoding)
