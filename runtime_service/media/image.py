"""A picture's file becomes the tensors that its model's processor makes of it."""

import contextlib
import functools
from pathlib import Path

import msgspec

from model_formats.pictures.settings import Processed
from runtime_service.media.decoders import Decoders
from service_core.errors import InvalidArgument
from service_core.processes.children import ForkServer

_CHILD = "runtime_service.media.image_child"


class Order(msgspec.Struct, frozen=True):
    data: bytes
    # The artifact's folder, which describes the processor.
    tokenizer: str
    path: str
    most_pixels: int


class Image(msgspec.Struct, frozen=True):
    processed: Processed
    path: str


class Images(Decoders[Image]):
    target, answer = f"{_CHILD}:serve", Image
    library, extra = "PIL", "pictures"
    # In pixels.
    small, largest, too_large = 1 << 24, 1 << 26, "PICTURE_TOO_LARGE"
    # A file of a hundred bytes can become tensors of as many megabytes.
    most_held, most_held_text = 16 << 30, "16 GiB of processed pictures"

    async def read(self, data: bytes, tokenizer: Path, folder: Path, held: contextlib.ExitStack) -> Image:
        return await self._decode(functools.partial(Order, data, str(tokenizer)), folder, held)

    def weight(self, decoded: Image, path: Path) -> int:
        return path.stat().st_size

    @staticmethod
    def unreadable(cause: str) -> InvalidArgument:
        return InvalidArgument("INVALID_PICTURE", f"It is no whole PNG, JPEG, WebP, GIF, BMP or TIFF file: {cause}.")

    def forks(self) -> ForkServer:
        return forks()


@functools.cache
def forks() -> ForkServer:
    """It takes seconds to start, so a model that sees calls this while it loads."""
    return ForkServer([_CHILD, "transformers.image_processing_backends", "PIL.Image:init"])
