"""The child process of `tasks`."""

import traceback
from pathlib import Path

import torch

from model_formats.adapters.binding import bind, open_base
from model_formats.adapters.lora import write_lora
from model_formats.adapters.sources import import_lora, import_table
from model_formats.adapters.tables import write_table
from runtime_service.adapters.tasks import Bind, Import, Outcome
from service_core.errors import ServiceError
from service_core.failure import Failure
from service_core.processes.channel import Channel

# Binding multiplies whole weight matrices. The other cores are for serving.
_BINDING_THREADS = 4


def run(channel: Channel) -> None:
    try:
        _perform(channel.receive(Import | Bind))
    except Exception as error:
        if not isinstance(error, ServiceError):
            traceback.print_exc()
        channel.send(Outcome(Failure.of(error)))
    else:
        channel.send(Outcome())


def _perform(task: Import | Bind) -> None:
    output = Path(task.output)
    if isinstance(task, Bind):
        torch.set_num_threads(min(torch.get_num_threads(), _BINDING_THREADS))
        with task.stored.reading() as stored:
            bind(stored, Path(task.checkpoint), output)
        return
    torch.set_num_threads(1)
    if task.kind == "lora":
        base = open_base(Path(task.checkpoint)) if task.checkpoint else None
        write_lora(output, import_lora(Path(task.source), task.spec, base, task.tower, task.framing))
    else:
        write_table(output, import_table(Path(task.source), task.task))
