"""Opens an artifact on one device, or on several ranks."""

from pathlib import Path

import torch
from msgspec.structs import replace

from model_executors.native.capabilities import check_load_options
from model_executors.native.devices import pick_device, require_card, require_cuda, unapplied_quantization
from model_executors.native.executor import NativeExecutor
from model_executors.native.parallel.supervisor import ParallelExecutor
from model_executors.native.placement import Placement, place
from model_executors.native.pooling.texts import TextsExecutor, pooled_options
from model_executors.native.rank import Rank
from model_executors.native.speech.windows import SpeechExecutor
from model_executors.protocol import Executor
from model_executors.remote import Start
from model_formats.checkpoint.spec_file import read_spec
from model_formats.spec.stack import ModelSpec
from service_core.logs import load_phase
from service_core.options.build import Limits
from service_core.options.load import LoadOptions


def open_native(folder: Path, limits: Limits, options: LoadOptions) -> Executor:
    check_load_options(options)
    spec = read_spec(folder / "checkpoint")
    placement = _place(spec, options)
    if spec.encoder and spec.mel_bins:
        with_tables = replace(limits, max_virtual_tokens=spec.encoder.max_positions)
        return SpeechExecutor(_open(folder, with_tables, options, placement), folder, spec.encoder)
    if not spec.decoder.pooler:
        return _open(folder, limits, options, placement)
    options, unapplied = pooled_options(spec.decoder, limits, options, placement.on_gpu)
    return TextsExecutor(_open(folder, limits, options, placement), spec.decoder, limits, unapplied)


def _open(folder: Path, limits: Limits, options: LoadOptions, placement: Placement) -> Executor:
    if len(placement.devices) > 1:
        return ParallelExecutor(Start(str(folder.absolute()), limits, options), placement)
    return NativeExecutor(folder, Rank(folder, limits, options, placement), options)


@load_phase("device")
def _place(spec: ModelSpec, options: LoadOptions) -> Placement:
    if options.device == "cpu":
        return place(spec, options, 0)
    if options.device == "cuda" or options.device_ids:
        require_cuda()
    elif why_cpu := pick_device().reason:
        return replace(place(spec, options, 0), why_cpu=why_cpu)
    placement = place(spec, options, torch.cuda.device_count())
    for device in placement.devices:
        require_card(torch.device(device).index)
    unapplied = unapplied_quantization(spec, torch.device(placement.devices[0]))
    return replace(placement, unapplied=placement.unapplied | unapplied)
