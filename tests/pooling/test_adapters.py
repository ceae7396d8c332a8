"""LoRA on embedders and classifiers gives what PEFT gives, beside other adapters and the base model."""

import numpy as np
import peft
import pytest
import torch
from msgspec.structs import replace

from builder_service.sources.detect import open_source
from builder_service.verify import pooled as verification
from builder_service.verify.reference import Original
from model_executors.probes import complete
from model_executors.protocol import TensorFile
from model_formats.adapters.binding import bind
from model_formats.adapters.fit import check_fit
from model_formats.adapters.lora import write_lora
from model_formats.adapters.sources import import_lora
from model_formats.adapters.stored import read_header
from service_core.errors import ServiceError
from service_core.options.build import BuildOptions
from tests.pooling.running import convert, opened, pooled, request, rows
from tests.pooling.tiny import TEXTS, expected, model_class, tiny, with_modules

_slow = pytest.mark.slow


def trained(family, labels, source, folder, seed=0, **settings):
    """Saves an adapter on every linear map, and returns the adapted model."""
    torch.manual_seed(seed)
    base = model_class(family, labels).from_pretrained(source, attn_implementation="eager")
    task = "SEQ_CLS" if labels else "FEATURE_EXTRACTION"
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, r=4, target_modules="all-linear", **settings))
    with torch.no_grad():
        for tensor in (each for each in model.parameters() if each.requires_grad):
            tensor.add_(0.05 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return model.base_model.model


def stored(folder, subject):
    path = folder / "stored"
    write_lora(path, import_lora(folder, subject.spec))
    check_fit(read_header(path), subject.spec, subject.limits)
    bind(path, subject.folder / "checkpoint", folder / "bound")
    return TensorFile(folder.name, str(folder / "bound"))


def model_of(family, labels, folder):
    source = tiny(family, folder, labels)
    return source if labels else with_modules(source, after=())


@pytest.mark.parametrize(
    ("family", "labels", "settings"),
    [
        ("bert", 2, {}),
        pytest.param("bert", 0, {"use_dora": True}, marks=_slow),
        *(pytest.param(family, 0, {}, marks=_slow) for family in ("mpnet", "t5", "llama")),
        *(pytest.param(family, 1, {}, marks=_slow) for family in ("roberta", "distilbert", "qwen3")),
    ],
)
def test_each_text_of_a_step_gets_its_own_adapter(family, labels, settings, tmp_path):
    source = model_of(family, labels, tmp_path / "source")
    subject = convert(source, tmp_path / "built", max_lora_rank=4)
    models = [None, *(trained(family, labels, source, tmp_path / f"a{seed}", seed, **settings) for seed in (1, 2))]
    files = [None, *(stored(tmp_path / f"a{seed}", subject) for seed in (1, 2))]
    asked = [replace(request(subject, TEXTS[:4], request_id=n), lora=file) for n, file in enumerate(files)]
    with opened(subject) as executor:
        complete(executor, asked)  # so that all are in their slots, and the next run shares its steps
        outputs = complete(executor, asked)
    truths = [expected(source, TEXTS[:4], model=model) for model in models]
    assert np.abs(truths[1] - truths[0]).max() > 0.01
    for own, truth in zip(asked, truths, strict=True):
        np.testing.assert_allclose(rows(own, outputs[own.id][-1]), truth, atol=1e-4)


@_slow
def test_a_head_with_other_labels_is_refused(tmp_path):
    subject = convert(tiny("bert", tmp_path / "two", 2), tmp_path / "built", max_lora_rank=4)
    trained("bert", 3, tiny("bert", tmp_path / "three", 3), tmp_path / "adapter")
    with pytest.raises(ServiceError, match=r"pooler has shape \[3, 32\] where the model's is \[2, 32\]"):
        stored(tmp_path / "adapter", subject)


@_slow
@pytest.mark.parametrize(("family", "labels"), [("bert", 2), ("bert", 0), ("llama", 1)])
def test_an_adapter_can_be_merged(family, labels, tmp_path):
    source = model_of(family, labels, tmp_path / "source")
    truth = expected(source, TEXTS, model=trained(family, labels, source, tmp_path / "adapter"))
    subject = convert(source, tmp_path / "built", merge_lora=str(tmp_path / "adapter"))
    np.testing.assert_allclose(pooled(subject, TEXTS), truth, atol=1e-4)
    tokenizer = open_source(source, BuildOptions()).text_references.pretrained
    assert verification.verify(subject, Original(source, tmp_path / "adapter"), tokenizer, None, print).max_error < 1e-4
