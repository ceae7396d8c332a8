"""Gathers what a job needs before it can start: its arrays, its grammar and its adapter's slot."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from model_executors.guides.guide import Guide
from model_executors.guides.pool import Guides
from model_executors.native.adapters import LoraSlots
from model_executors.native.model import Transformer
from model_executors.native.scheduling.job import NO_LORA, Job
from model_executors.native.speech.stem import Stem
from model_executors.protocol import Rows
from service_core.errors import DataLoss, InvalidArgument, ServiceError, Unimplemented

if TYPE_CHECKING:
    from model_executors.native.pictures.tower import Tower

_CACHED_TABLES = 64


class Intake:
    def __init__(self, folder: Path, model: Transformer, lora: LoraSlots | None, tower: "Tower | None") -> None:
        self._model = model
        self._lora = lora
        self._tower = tower
        self.guides = Guides(folder, model.vocab_size)
        # A job's one guide while its grammar compiles, and then those of its sequences.
        self._compiling: dict[Job, Guide] = {}
        self._following: dict[Job, list[Guide]] = {}
        self._table = lru_cache(_CACHED_TABLES)(self._load)
        self._stem = Stem(folder / "checkpoint" / "encoder", model.device) if model.spec.mel_bins else None
        # Jobs that hold the stem's rows.
        self._sounding: set[Job] = set()
        # Jobs that can never start. The caller fails and clears them.
        self.failed: dict[Job, ServiceError] = {}

    def begin(self, job: Job) -> None:
        request, model = job.request, self._model
        if request.pictures:
            if self._tower is None:
                raise Unimplemented("OPTION_UNSUPPORTED", "As this model is built and loaded, it takes no pictures.")
            self._tower.begin(job)
        elif request.prompt_table is not None and request.audio is None:
            job.table = self._table("prompt_table", request.prompt_table, model.hidden_size)
            if model.row_width > model.hidden_size:
                job.table = torch.nn.functional.pad(job.table, (0, model.row_width - model.hidden_size))
        if request.encoder_output is not None and not request.pictures:
            job.encoder_output = self._load(
                "encoder_output", request.encoder_output, model.spec.decoder.encoder_hidden_size or 0
            )
        if job.guided:
            self._compiling[job] = self.guides.open(job.decoding)

    def ready(self, job: Job) -> bool:
        try:
            return job not in self.failed and self._has_guide(job) and self._has_slot(job) and self._has_sound(job)
        except ServiceError as error:
            self.failed[job] = error
            return False

    def release_sounds(self) -> None:
        """Call this once a step's sources are encoded. A job that is preempted later gets its rows again."""
        for job in [job for job in self._sounding if job.rows]:
            self._sounding.remove(job)
            job.table = None

    def end(self, job: Job) -> None:
        self._sounding.discard(job)
        if compiling := self._compiling.pop(job, None):
            self.guides.release(compiling)
        for guide in self._following.pop(job, ()):
            self.guides.release(guide)
        self.failed.pop(job, None)
        if self._lora is not None and job.request.lora is not None:
            if job.lora_slot == NO_LORA:
                self._lora.abandon(job.request.lora)
            else:
                self._lora.release(job.request.lora)

    def close(self) -> None:
        self.guides.close()

    def _has_guide(self, job: Job) -> bool:
        if opening := self._compiling.get(job):
            if not opening.ready:
                return False
            if error := self._compiling.pop(job).error:
                raise error
            self._following[job] = [opening.copy() for _ in job.sequences]
            for sequence, guide in zip(job.sequences, self._following[job], strict=True):
                sequence.guide = guide
        return True

    def _has_slot(self, job: Job) -> bool:
        if self._lora is None or job.request.lora is None or job.lora_slot != NO_LORA:
            return True
        slot = self._lora.acquire(job.request.lora, job.request.tenant)
        job.lora_slot = NO_LORA if slot is None else slot
        return slot is not None

    def _has_sound(self, job: Job) -> bool:
        """Computed only when the job's turn has come, so that a long queue takes none of the device's memory."""
        if self._stem and job.request.audio and job.table is None:
            rows = self._stem(job.request.audio)
            # The other ranks get them from the host.
            job.table = rows if self._model.group.size == 1 else rows.cpu()
            self._sounding.add(job)
        return True

    def _load(self, field: str, rows: Rows, width: int) -> Tensor:
        try:
            with rows.file.reading() as path:
                tensor = load_file(path)["rows"].to(self._model.dtype, copy=True)
        except (OSError, KeyError, SafetensorError) as error:
            raise DataLoss("UNREADABLE_ROWS", f"{field}: its file cannot be read: {error}") from error
        if tensor.shape != (rows.count, width):
            raise InvalidArgument(
                "INVALID_SHAPE", f"{field} has the shape {list(tensor.shape)}; this model takes [rows, {width}]."
            )
        if not torch.isfinite(tensor).all():
            raise InvalidArgument("NOT_FINITE", f"{field} has values that are NaN or beyond {self._model.dtype}.")
        return tensor.pin_memory() if self._model.device.type == "cuda" else tensor
