"""Opens an artifact on one device, or on several ranks."""

from pathlib import Path

import torch

from model_executors.native.capabilities import check_load_options
from model_executors.native.executor import NativeExecutor
from model_executors.native.parallel.supervisor import ParallelExecutor
from model_executors.native.placement import place
from model_executors.native.rank import Rank
from model_executors.protocol import Executor
from model_executors.remote import Start
from model_formats.trtllm.config import read_spec
from service_core.options.build import Limits
from service_core.options.load import LoadOptions


def open_native(folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    check_load_options(options)
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    placement = place(read_spec(folder / "checkpoint"), options, gpus)
    if len(placement.devices) > 1:
        return ParallelExecutor(Start(str(folder.absolute()), limits, options), placement)
    return NativeExecutor(folder, Rank(folder, limits, options, placement), options)
