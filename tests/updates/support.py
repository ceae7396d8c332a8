"""An executor in this process, whose weights a test changes."""

import itertools

import torch

from builder_service.calibrate.calibration import measure_ranges
from builder_service.calibrate.quantize import quantize
from builder_service.convert import plan_conversion
from enginehouse.state_dicts import write_state_dict
from model_executors import open_executor
from model_executors.commands import CommitWeights, StageMore, StageTensors
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.model.running import all_logits, token_lists

TOKENS, SOURCES = token_lists(12), token_lists(7, seed=1)
_numbers = itertools.count()


class Running:
    def __init__(self, source, scratch, load=None, **options):
        self.folder = scratch / f"artifact-{next(_numbers)}"
        options = BuildOptions(**{"dtype": "float32", "max_seq_len": 64} | options)
        conversion = plan_conversion(source, options)
        conversion.write(self.folder)
        prompts = ["The quick brown fox jumps over the lazy dog."]
        quantize(self.folder / "checkpoint", options, lambda: measure_ranges(self.folder, prompts, conversion.limits))
        load = LoadOptions(**{"device": "cpu", "kv_cache_tokens": 512, "max_batch_size": 4} | (load or {}))
        self.executor = open_executor("native", self.folder, conversion.limits, load)

    def stage(self, command):
        outcome = self.executor.perform(command)
        while outcome.pending:
            outcome = self.executor.perform(StageMore())
        if outcome.failure:
            raise outcome.failure.error()
        return outcome

    def update(self, state_dict):
        folder = self.folder.parent / f"update-{next(_numbers)}"
        folder.mkdir()
        write_state_dict(state_dict, folder)
        outcome = self.stage(StageTensors(str(folder / "model.safetensors")))
        self.executor.perform(CommitWeights())
        return outcome

    def logits(self):
        model = self.executor._model
        return all_logits(model, TOKENS, SOURCES if model.spec.encoder else ())[0]


@torch.no_grad()
def trainers_logits(model):
    tokens = torch.tensor(TOKENS)
    if model.config.is_encoder_decoder:
        return model(torch.tensor(SOURCES), decoder_input_ids=tokens).logits[0]
    return model(tokens).logits[0]


def take(model, other, *words):
    """Gives `model` those tensors of `other` whose names have one of the words, and returns them."""
    chosen = {name: tensor for name, tensor in other.state_dict().items() if any(word in name for word in words)}
    assert chosen
    model.load_state_dict(chosen, strict=False)
    return chosen
