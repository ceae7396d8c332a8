import pytest
import torch

from model_executors.native.model import load_transformer
from tests.model.running import all_logits, convert, token_lists
from tests.support.marks import quick
from tests.support.tiny_models import DECODERS, ENCODER_DECODERS, reference_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", quick(DECODERS | ENCODER_DECODERS, "llama", "gemma2", "mixtral", "granite4", "t5"))
@torch.inference_mode()
def test_logits_equal_transformers(family, device, source, tmp_path):
    folder = source(family)
    model = load_transformer(convert(folder, tmp_path, dtype="float32"), torch.device(device), max_positions=512)
    sequences = token_lists(170, 5, 40)
    sources = token_lists(7, 150, 33, seed=1) if family in ENCODER_DECODERS else ()
    reference = reference_model(folder)

    for index, logits in enumerate(all_logits(model, sequences, sources)):
        ids = torch.tensor([sequences[index]])
        expected = reference(torch.tensor([sources[index]]), decoder_input_ids=ids) if sources else reference(ids)
        torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", DECODERS)
@torch.inference_mode()
def test_bfloat16_strays_no_further_than_in_transformers(family, source, tmp_path):
    checkpoint, ids = convert(source(family), tmp_path, dtype="bfloat16"), token_lists(300, 9)
    ours = all_logits(load_transformer(checkpoint, torch.device("cuda"), max_positions=512), ids, decoded=8)[0]
    exact, theirs = (
        reference_model(source(family), dtype)(torch.tensor(ids[:1])).logits[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - exact).norm(dim=-1).median() < 1.5 * (theirs - exact).norm(dim=-1).median()
