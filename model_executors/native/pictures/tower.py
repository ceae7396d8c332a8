"""Computes the rows of the pictures that a step reads, just before it.

So a step's budget of tokens also bounds the tower's work, and a picture inside a cached prefix costs nothing.
"""

import logging
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from model_executors.native.kernels.reference.packing import has_own_arithmetic
from model_executors.native.model import Transformer
from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.spans import Spans
from model_executors.native.scheduling.step import Step
from model_executors.protocol import Picture, Request, Rows, TensorFile
from model_formats.pictures.tower import TowerModules
from model_formats.spec.tower import TOWER_FOLDER, TOWER_WEIGHTS
from service_core.errors import DataLoss, FailedPrecondition, InvalidArgument, ResourceExhausted, ServiceError

_log = logging.getLogger(__name__)
# For the rows of recent pictures.
_CACHED_BYTES = 1 << 28
# A call has room for this many of the largest pictures, or for these bytes if that is less, but always for one.
_BATCH_PICTURES, _BATCH_BYTES = 64, 1 << 30


class _Loaded(NamedTuple):
    name: str
    rows: int
    inputs: dict[str, Tensor]
    working_bytes: int


class Tower:
    """Knows a picture by the name that `restate` gives it, which takes the place of its file's digest."""

    def __init__(self, checkpoint: Path, model: Transformer, max_input_len: int) -> None:
        assert model.tower
        self._spec, self._model = model.tower, model
        encoded = model.spec.decoder.encoder_hidden_size if model.tower.entry == "encoder_output" else None
        self._width = encoded or model.row_width
        stored = load_file(checkpoint / TOWER_FOLDER / TOWER_WEIGHTS)
        # A CPU takes many times longer in a type that it can only emulate.
        dtype = model.dtype if model.device.type == "cuda" or has_own_arithmetic(model.dtype) else torch.float32
        try:
            self._modules = TowerModules(self._spec.config, stored, dtype)
            self._modules.fill(stored, model.device)
        except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
            raise FailedPrecondition(
                "IMPLEMENTATION_MISMATCH",
                f"transformers {transformers.__version__} cannot make the artifact's vision tower "
                f"({type(error).__name__}: {error}). Install the builder's version, or build it again.",
            ) from error
        patches = self._spec.most_patches
        if self._spec.rope_axes:
            # The processor's limit can be far more than a prompt holds.
            patches = min(patches, max_input_len * self._spec.merge_size**2)
        rows = min(patches // self._spec.merge_size**2, self._spec.most_rows or max_input_len)
        largest = self._modules.working_bytes(patches, rows * self._width)
        self._batch_bytes = max(largest, min(_BATCH_PICTURES * largest, _BATCH_BYTES))
        # What the KV cache must leave free. The last picture of a step can reach far beyond the step's own rows.
        self.reserved_bytes = self._batch_bytes + _CACHED_BYTES + rows * self._width * model.dtype.itemsize
        # Rows by the picture's name, least recently used first.
        self._cached: OrderedDict[str, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._lent: list[Job] = []
        # A step in which a picture failed has still published its pages. A new name keeps them from being found.
        self._failures: Counter[str] = Counter()

    def restate(self, request: Request) -> Request:
        """Names each picture by its content, tenant and cache salt. Where a model reads it as a prompt table or as
        an encoder's output, that field is set too, so that the scheduler and the cache treat it as one."""

        def named(file: TensorFile) -> TensorFile:
            scope = self._failures[file.digest], request.tenant, request.decoding.cache_salt
            return replace(file, digest=f"{file.digest} {scope!r}")

        pictures = tuple(Picture(named(each.file), each.rows) for each in request.pictures)
        request = replace(request, pictures=pictures)
        if self._spec.entry == "tokens" or request.prompt_table or request.encoder_output:
            return request
        return replace(request, **{self._spec.entry: Rows(pictures[0].file, pictures[0].rows)})

    def begin(self, job: Job) -> None:
        """Check a restated request, and find its pictures' places in the prompt."""
        request, spec = job.request, self._spec
        pictures, given = request.pictures, request.prompt_table or request.encoder_output
        if given and given.file != pictures[0].file:
            raise InvalidArgument("INVALID_PROMPT", "Pictures cannot go with a prompt table or encoder_output.")
        if spec.entry != "tokens":
            if len(pictures) > 1:
                raise InvalidArgument("PICTURE_COUNT", f"This model takes one picture, not {len(pictures)}.")
            return
        names, counts = [each.file.digest for each in pictures], [each.rows for each in pictures]
        if min(counts) < 1 or (spec.bidirectional_layers and max(counts) > spec.most_rows):
            raise InvalidArgument("INVALID_PICTURE", f"The model's tower cannot make {counts} rows of the pictures.")
        job.spans = spans = Spans(request.prompt, spec.placeholder_id, names, counts)
        if spec.bidirectional_layers:
            spans.see_each_other()
        if spec.rope_axes:
            spans.place_on_grids([_grid_width(each.file) // spec.merge_size for each in pictures])

    def supply(self, step: Step) -> dict[str, ServiceError]:
        """Lend the step's jobs their rows until the next step. Returns the errors by picture; those get zeros."""
        for job in self._lent:
            job.table = job.encoder_output = None
            job.picture_rows.clear()
        needs = list(_needs(step))
        self._lent = [job for job, _ in needs]
        pictures = {each.file.digest: each for each in (job.request.pictures[index] for job, index in needs)}
        failed = self._compute([each for name, each in pictures.items() if name not in self._cached])
        self._failures.update(name.partition(" ")[0] for name in failed)
        for job, index in needs:
            picture = job.request.pictures[index]
            if (name := picture.file.digest) in failed:
                rows = torch.zeros(picture.rows, self._width, dtype=self._model.dtype)
            else:
                rows = self._cached[name]
                self._cached.move_to_end(name)
            if self._spec.entry == "tokens":
                job.picture_rows[index] = rows
            elif self._spec.entry == "prompt_table":
                job.table = rows
            else:
                job.encoder_output = rows
        # What this step reads stays, since the next chunk of a large picture will too.
        while self._cached_bytes > _CACHED_BYTES and next(iter(self._cached)) not in pictures:
            self._cached_bytes -= self._cached.popitem(last=False)[1].nbytes
        return failed

    def drop_rows(self) -> None:
        """For a sleep: they lie in the device's working memory."""
        self._cached.clear()
        self._cached_bytes = 0

    def _compute(self, pictures: list[Picture]) -> dict[str, ServiceError]:
        failed: dict[str, ServiceError] = {}
        loaded = []
        for picture in pictures:
            try:
                with _reading(picture.file) as path:
                    inputs = load_file(path)
            except ServiceError as error:
                failed[picture.file.digest] = error
            else:
                size = self._modules.working_bytes(self._modules.patches(inputs), picture.rows * self._width)
                loaded.append(_Loaded(picture.file.digest, picture.rows, inputs, size))
        batches = list(_batches(loaded, self._batch_bytes))
        while batches:
            batch = batches.pop()
            try:
                self._run(batch)
            except (RuntimeError, ValueError, IndexError, KeyError, TypeError) as error:
                if len(batch) > 1:
                    batches += [[one] for one in batch]
                else:
                    failed[batch[0].name] = _explained(error)
        return failed

    def _run(self, batch: list[_Loaded]) -> None:
        model, counts = self._model, [each.rows for each in batch]
        joined = {name: torch.cat([each.inputs[name] for each in batch]).to(model.device) for name in batch[0].inputs}
        rows = self._modules(joined)
        if rows.shape != (sum(counts), self._width):
            raise ValueError(f"it gave {list(rows.shape)} in place of {[sum(counts), self._width]}")
        # The other ranks get them from the host.
        device = model.device if model.group.size == 1 else torch.device("cpu")
        for each, own in zip(batch, rows.split(counts), strict=True):
            self._cached[each.name] = own = own.to(device, model.dtype, copy=True)
            self._cached_bytes += own.nbytes


def _needs(step: Step) -> Iterator[tuple[Job, int]]:
    """Each job with the index of a picture."""
    yield from ((job, 0) for job in step.encoded if job.request.pictures)
    for sequence, start, tokens, *_ in step.chunks:
        job = sequence.job
        if job.spans:
            yield from ((job, span.picture) for span in job.spans.within(start, start + len(tokens)))
        elif job.request.pictures and start < job.virtual_len:
            yield job, 0


def _batches(pictures: list[_Loaded], most_bytes: int) -> Iterator[list[_Loaded]]:
    alike: dict[Hashable, list[_Loaded]] = defaultdict(list)
    for each in pictures:
        shapes = tuple((name, tensor.shape[1:]) for name, tensor in each.inputs.items())
        # Pixtral would join them into one sequence, with a mask of its length squared.
        alike[each.name if "image_sizes" in each.inputs else shapes].append(each)
    for group in alike.values():
        batch: list[_Loaded] = []
        for each in group:
            if batch and sum(one.working_bytes for one in (*batch, each)) > most_bytes:
                yield batch
                batch = []
            batch.append(each)
        yield batch


def _grid_width(file: TensorFile) -> int:
    with _reading(file) as path, safe_open(path, "pt") as tensors:
        return int(tensors.get_tensor("image_grid_thw")[0, 2])


@contextmanager
def _reading(file: TensorFile) -> Iterator[Path]:
    try:
        with file.reading() as path:
            yield path
    except (OSError, SafetensorError) as error:
        raise DataLoss("UNREADABLE_PICTURE", f"A processed picture's file cannot be read: {error}") from error


def _explained(error: Exception) -> ServiceError:
    if isinstance(error, torch.OutOfMemoryError):
        message = "The vision tower has no room for this picture. Shrink it, or the KV cache."
        return ResourceExhausted("OUT_OF_MEMORY", message)
    _log.warning("The vision tower failed on a picture", exc_info=error)
    return InvalidArgument("INVALID_PICTURE", f"The model's vision tower cannot take this picture: {error!s:.200}")
