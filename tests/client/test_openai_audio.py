"""OpenAI's own package against the routes for speech, with published weights."""

import shutil

import pytest

from tests.speech.sounds import spoken
from tests.support.http import connect

pytestmark = [pytest.mark.tools, pytest.mark.hub, pytest.mark.slow]
pytestmark.append(pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"))
openai = pytest.importorskip("openai", reason="openai is not installed")


@pytest.fixture(scope="module")
def audio(client):
    client.build("openai/whisper-tiny", "hearer", verify=False).wait()
    client.load("hearer")
    with connect(client.runtime) as api:
        yield api.audio
    client.unload("hearer")


def test_a_transcription_whole_and_streamed(audio):
    call = {"model": "hearer", "file": ("call.wav", spoken("We are going to the market.")), "language": "en"}
    whole = audio.transcriptions.create(**call, response_format="verbose_json", timestamp_granularities=["segment"])
    assert "market" in whole.text
    assert [(each.start, each.text.strip()) for each in whole.segments] == [(0, whole.text)]
    *deltas, done = audio.transcriptions.create(**call, stream=True, temperature=0)
    assert "".join(each.delta for each in deltas) == done.text == whole.text
    assert (done.type, done.usage.input_tokens) == ("transcript.text.done", 1500)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as caught:
            audio.transcriptions.create(**call | {"file": b"no sound"}, stream=stream)
        assert caught.value.code == "INVALID_AUDIO"


def test_a_translation(audio, client):
    file = spoken("Buenos días. Hoy vamos al mercado para comprar pan.", "es")
    own = {"language": "es", "max_tokens": 8}
    text = audio.translations.create(model="hearer", file=("call.wav", file), response_format="text", extra_body=own)
    spanish, english = (client.generate("hearer", audio=file, translate=each, **own).text for each in (False, True))
    assert text.strip() == english.strip() != spanish.strip()
