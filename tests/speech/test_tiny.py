"""A tiny random Whisper with a window of one second, in this process: what the published weights do not reach."""

import shutil
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.numpy import save_file

from builder_service.convert import plan_conversion
from model_executors.commands import StageTensors
from model_executors.native.speech.stem import Stem
from model_executors.probes import complete
from model_executors.protocol import Audio, Decoding, Request, Rows, TensorFile
from service_core.errors import InvalidArgument
from service_core.options.build import BuildOptions
from tests.native.driving import Driver
from tests.pooling.running import convert, opened
from tests.pooling.test_adapters import stored
from tests.pooling.tiny import edit_json

pytestmark = [pytest.mark.slow, pytest.mark.hub]
PUBLISHED = "openai/whisper-tiny"
PROMPT = [50258, 50259, 50359, 50363]
SOUNDS = np.random.default_rng(0).normal(size=(2, 100, 128)).astype(np.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(
        PUBLISHED, d_model=32, num_mel_bins=128, max_source_positions=50, init_std=0.3, **stacks
    )
    torch.manual_seed(0)
    model, folder = transformers.WhisperForConditionalGeneration(config).eval(), tmp_path_factory.mktemp("whisper")
    model.generation_config = transformers.GenerationConfig.from_pretrained(PUBLISHED)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(PUBLISHED).save_pretrained(folder)
    return folder


def request(number, folder, lora=None, timestamps=False):
    save_file({"rows": SOUNDS[number % 2]}, path := folder / f"{number}.safetensors")
    audio = Audio(spectrogram=Rows(TensorFile(str(number % 2), str(path)), 100), frames=100, timestamps=timestamps)
    decoding = Decoding(max_tokens=8) if timestamps else Decoding(max_tokens=1, generation_logits=True)
    return Request(id=number, prompt=PROMPT, audio=audio, lora=lora, decoding=decoding)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_sound_and_adapter_of_a_batch_gives_transformers_logits(source, ranks, tmp_path):
    targets = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(transformers.WhisperForConditionalGeneration.from_pretrained(source), settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    inputs = {"input_features": torch.tensor(SOUNDS).mT, "decoder_input_ids": torch.tensor([PROMPT] * 2)}
    with torch.no_grad():
        adapted = model(**inputs).logits[:, -1]
        with model.disable_adapter():
            truth = torch.cat([model(**inputs).logits[:, -1], adapted])
    assert min((truth[0] - truth[other]).abs().max() for other in (1, 2)) > 0.1
    subject = convert(source, tmp_path / "built", max_lora_rank=2)
    lora = stored(tmp_path / "adapter", subject)
    with opened(subject, ranks=ranks, device="cpu") as executor:
        outputs = complete(executor, [request(number, tmp_path, lora if number > 1 else None) for number in range(4)])
        executor.cancel(0)
        executor.submit([request(4, tmp_path, timestamps=True)])
        executor.cancel(4)
        while not (ended := [output for output in executor.poll(0.01) if output.final]):
            pass
        assert ended[0].finish_reason == "cancelled"
        assert executor.perform(StageTensors(str(source / "model.safetensors"))).failure.reason == "NOT_UPDATABLE"
        found = [np.load(outputs[number][-1].details.generation_logits)[0] for number in range(4)]
    np.testing.assert_allclose(found, truth, atol=1e-3)


def test_the_stems_rows_go_once_they_are_encoded_and_come_again_after_a_preemption(source, tmp_path, monkeypatch):
    made, call = [], Stem.__call__

    def watched(self, audio):
        made.append(weakref.ref(rows := call(self, audio)))
        return rows

    monkeypatch.setattr(Stem, "__call__", watched)
    subject = convert(source, tmp_path / "built")
    asked = [replace(request(number, tmp_path), decoding=Decoding(max_tokens=100)) for number in range(2)]
    with opened(subject, device="cpu") as executor:
        expected = [answer.tokens for answer in Driver(executor).run(*asked)]
        executor.submit(asked)
        executor.poll(0)
        assert executor.stats().running == 2 and [each() for each in made] == [None] * 4
    with opened(subject, device="cpu", kv_cache_tokens=256) as executor:
        assert [answer.tokens for answer in Driver(executor).run(*asked)] == expected
        assert executor.stats().preemptions and len(made) > 6


def test_what_cannot_apply_is_refused_by_name(source):
    with pytest.raises(InvalidArgument, match=r"(?s)max_input_len.*max_virtual_tokens.*calibrated"):
        plan_conversion(source, BuildOptions(max_input_len=20, max_virtual_tokens=4, quantization="fp8"))


def test_a_tokenizer_of_another_release_is_refused(source, tmp_path):
    # These are large-v3's. With the earlier tokenizer's id for transcribing, it would translate.
    ids = {"task_to_id": {"transcribe": 50360, "translate": 50359}, "no_timestamps_token_id": 50364}
    edit_json(shutil.copytree(source, tmp_path / "source") / "generation_config.json", **ids)
    with pytest.raises(InvalidArgument, match=r"transcribe\|> the id 50360, and the tokenizer 50359"):
        plan_conversion(tmp_path / "source", BuildOptions())
