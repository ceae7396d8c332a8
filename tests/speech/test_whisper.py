"""Published Whisper weights through real services, beside transformers, on speech from espeak-ng."""

import json
import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import transformers

import enginehouse
from enginehouse.cli import command_parser, generating
from enginehouse.results import join
from runtime_service.media.sound_child import decode
from tests.speech.sounds import encoded, spoken
from tests.support.forms import send_form

pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]
NAME = os.environ.get("ENGINEHOUSE_TEST_WHISPER", "openai/whisper-tiny")
ENGLISH = "The weather is very nice today. We are going to the market to buy some bread."
SPANISH = "Buenos días. Hoy vamos al mercado para comprar pan."


@pytest.fixture(scope="module")
def whisper(client):
    artifact = client.build(NAME, "whisper", max_beam_width=2).wait()
    assert artifact.verification.kind == "compared"
    assert client.load("whisper", artifact).load_check.startswith("passed")
    yield "whisper"
    client.unload("whisper", adapters="drop")


@pytest.fixture(scope="module")
def truth():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    processor = transformers.WhisperProcessor.from_pretrained(NAME)

    def generate(file, earlier="", **options):
        samples = decode(file, 100)
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
        options |= {"prompt_ids": processor.get_prompt_ids(earlier, return_tensors="pt")} if earlier else {}
        output = model.generate(features, **options)
        if not whole:
            return processor.decode(output[0], skip_special_tokens=True)
        return [
            (float(each["start"]), float(each["end"]), processor.decode(each["tokens"], skip_special_tokens=True))
            for each in output["segments"][0]
        ]

    return generate


def test_a_short_recording(client, whisper, truth):
    result = client.generate(whisper, audio=(file := spoken(ENGLISH)))
    assert result.text == truth(file)
    assert "market" in result.text
    assert (result.summary.language, result.summary.prompt_tokens) == ("en", 1500)
    beams = client.generate(whisper, "At the market.", audio=file, language="English", beam_width=2, max_tokens=8)
    assert beams.text == truth(file, "At the market.", language="en", num_beams=2, max_new_tokens=8)


def test_translation(client, whisper, truth):
    file = spoken(SPANISH, "es")
    result = join(list(client.stream(whisper, audio=file, translate=True, max_tokens=12)))
    assert result.summary.language == "es"
    assert result.text == truth(file, task="translate", max_new_tokens=12)


def test_a_long_recording(client, whisper, truth):
    texts = [ENGLISH, "My brother lives in a small house near the river.", "Thank you very much for your help."]
    parts = [np.pad(decode(spoken(text), 100), (0, 11 * 16000))[: 13 * 16000] for text in texts]
    file = encoded([np.concatenate(parts)[: 31 * 16000]], 16000)
    deltas = list(client.stream(whisper, audio=file, language="en"))
    assert sum(bool(delta.text) for delta in deltas) == 2, "one for each window"
    result = join(deltas)
    expected = truth(file, language="en", return_timestamps=True, return_segments=True)
    segments = result.summary.segments
    assert [each.text for each in segments] == [text for *_, text in expected]
    times = [(start, min(end, 31)) for start, end, _ in expected]
    np.testing.assert_allclose([(each.start, each.end) for each in segments], times, atol=1e-6)
    assert result.text == "".join(each.text for each in segments)


def test_bad_requests_fail_alone_and_by_name(client, whisper, serve):
    file, silence = spoken("Hello"), encoded([np.zeros(3601 * 100)], 100, "flac", "flac")
    for model, request, reason in [
        (whisper, {"prompt": "Hello"}, "INVALID_PROMPT"),
        (whisper, {"audio": file, "prompt": [5]}, "INVALID_PROMPT"),
        (whisper, {"audio": b"no sound"}, "INVALID_AUDIO"),
        (whisper, {"audio": silence}, "AUDIO_TOO_LONG"),
        (whisper, {"audio": file, "language": "Elvish"}, "UNKNOWN_LANGUAGE"),
        (whisper, {"audio": file, "timestamps": True, "logprobs": 1}, "INVALID_OPTIONS"),
        (whisper, {"audio": file, "logits_processors": ["=timestamps"]}, "LIMIT_EXCEEDED"),
        (whisper, {"audio": file, "compression_ratio_threshold": 1.35}, "UNKNOWN_OPTION"),
        (whisper, {"audio": file, "temperature": (0.0, 0.2)}, "INVALID_OPTION"),
        (text_model := serve("llama").name, {"audio": file}, "INVALID_PROMPT"),
        (text_model, {"prompt": "Hello", "language": "en"}, "INVALID_PROMPT"),
    ]:
        with pytest.raises(enginehouse.Error) as caught:
            client.generate(model, **request)
        assert caught.value.reason == reason
    assert client.generate(whisper, audio=file, deadline_seconds=1e-6).finish_reason == "deadline"


def post(client, route, headers=None, **fields):
    reply = send_form(client.runtime, f"/v1/audio/{route}", fields, headers)
    return reply.status, reply.data.decode() if reply.status == 200 else json.loads(reply.data)["error"]["code"]


def test_the_routes_and_the_command(client, whisper, tmp_path, monkeypatch, capsys):
    form = {"model": whisper, "file": spoken("We are going to the market."), "language": "en"}
    text = json.loads(post(client, "transcriptions", **form, temperature="0")[1])["text"]
    assert "market" in text
    verbose = json.loads(post(client, "translations", **form, response_format="verbose_json")[1])
    assert (verbose["task"], verbose["segments"][0]["start"]) == ("translate", 0)
    assert post(client, "transcriptions", **form, response_format="srt")[1].startswith("1\n00:00:00,000 --> 00:00:0")
    assert post(client, "transcriptions", **form, response_format="text") == (200, f"{text}\n")
    assert post(client, "transcriptions", {"Origin": "http://page.example"}, **form) == (403, "FORBIDDEN")
    assert post(client, "transcriptions", **form, timestamp_granularities="word") == (400, "INVALID_FIELD")
    assert post(client, "transcriptions", **form, chunking_strategy="auto") == (400, "UNSUPPORTED_FIELD")
    assert post(client, "transcriptions", **form, response_format="srt", stream="true") == (400, "INVALID_FIELD")
    assert post(client, "transcriptions", model=whisper) == (400, "INVALID_FIELD")
    (tmp_path / "call.wav").write_bytes(form["file"])
    # In place of services of its own, which other tests start.
    monkeypatch.setattr(generating, "private_model", lambda *_: nullcontext((client, client.get_model(whisper))))
    arguments = command_parser("run").parse_args([NAME, "--audio", str(tmp_path / "call.wav"), "--language", "en"])
    arguments.handler(arguments)
    assert capsys.readouterr().out.strip() == text
