"""PEFT adapters of a model with a tower: served on the text half, and merged into both."""

import peft
import pytest
import torch
import transformers
from msgspec.structs import replace

from builder_service.verify import gate
from builder_service.verify.reference import Original
from model_formats.adapters.sources import import_lora
from service_core.errors import InvalidArgument
from tests.pictures.files import saved
from tests.pictures.running import Built, assert_close, run
from tests.pictures.tiny import picture, write_source
from tests.pooling.test_adapters import stored

pytestmark = pytest.mark.slow
CHAT = "What is {} the house?", [picture(0)]


def adapted(source, folder, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, attn_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_an_adapter_of_both_halves_is_merged_and_not_served(family, tmp_path):
    source, adapter = write_source(family, tmp_path / "source"), tmp_path / "adapter"
    model = adapted(source, adapter, target_modules=["q_proj", "v_proj"])
    built = Built(source, tmp_path / "artifact", merge_lora=str(adapter), max_seq_len=112)
    built.model = model.merge_and_unload()
    with built.open() as executor:
        assert_close(run(executor, built.request(*CHAT))[0][0], built.expected(*CHAT))
    original = Original(source, adapter, built.conversion.source.text_references.pretrained)
    assert "a picture" in gate.verify(built.subject, original, None, lambda _: None).reason
    with pytest.raises(InvalidArgument, match="changes the vision tower"):
        import_lora(adapter, built.conversion.spec, tower=True)


@pytest.mark.parametrize("added", ["", "Be brief. "], ids=["inherited-template", "own-template"])
def test_a_merged_adapter_keeps_the_template_and_the_processor_that_it_was_trained_with(client, tmp_path, added):
    source, adapter = write_source("smolvlm", tmp_path / "source"), tmp_path / "adapter"
    adapted(source, adapter, target_modules=r".*text_model.*\.[qv]_proj")
    processor = transformers.Idefics3Processor.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if added:
        tokenizer.chat_template = processor.chat_template = added + processor.chat_template
    processor.image_processor.do_image_splitting = False
    tokenizer.save_pretrained(adapter)
    processor.image_processor.save_pretrained(adapter)

    def chat(image):
        return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]}]

    client.load("merged", client.build(source, "merged", dtype="float32", merge_lora=str(adapter)).wait())
    ids = client.tokenize("merged", messages=chat(saved(picture(0))))
    client.unload("merged")
    assert [ids] == processor.apply_chat_template(chat(picture(0)), add_generation_prompt=True, tokenize=True)


def test_an_adapter_of_the_text_half_is_served_with_pictures(tmp_path):
    source = write_source("smolvlm", tmp_path / "source")
    model = adapted(source, tmp_path / "adapter", target_modules=r".*text_model.*\.[qv]_proj")
    built = Built(source, tmp_path / "artifact", max_lora_rank=2)
    plain, built.model = built.expected(*CHAT), model.merge_and_unload()
    lora = stored(tmp_path / "adapter", built.subject)
    with built.open() as executor:
        assert_close(run(executor, built.request(*CHAT))[0][0], plain)
        assert_close(run(executor, replace(built.request(*CHAT), lora=lora))[0][0], built.expected(*CHAT))
