"""The process that decodes one picture with Pillow, and writes what the model's processor makes of it."""

import warnings
from pathlib import Path

import torch

from model_formats.pictures.processor import Processor
from runtime_service.media.child import answer
from runtime_service.media.image import Image, Order
from runtime_service.media.pixels import decode
from service_core.processes.channel import Channel
from service_core.store.files import disk_errors

_MAX_CPU_SECONDS = 30


def serve(channel: Channel) -> None:
    # Each further thread's stack would count against the limit on memory.
    torch.set_num_threads(1)
    # What Pillow has to say of a caller's file is nothing for the server's log.
    warnings.filterwarnings("ignore", module="PIL")
    answer(channel, Order, _write, _MAX_CPU_SECONDS, "Scale it down.")


def _write(order: Order) -> Image:
    processor, path = Processor(Path(order.tokenizer)), Path(order.path)
    pixels = decode(order.data, order.most_pixels)
    with disk_errors(path.parent):
        return Image(processor.process(pixels, path), order.path)
