"""Files become samples, samples a spectrogram, and tokens segments."""

import numpy as np
import pytest
import torch
import transformers

from model_executors.native.speech.timestamps import _apply_rules
from model_formats.speech import SAMPLE_RATE, Speech, log_mel
from runtime_service.api.http.audio import subtitles
from runtime_service.media.sound_child import decode
from runtime_service.requests.outputs import Segment
from service_core.errors import InvalidArgument
from tests.speech.sounds import encoded, tone


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_s24le", 96000),
        ("flac", "flac", 22050),
        ("mp3", "libmp3lame", 44100),
        ("ogg", "libopus", 48000),
        ("ipod", "aac", 44100),
        ("webm", "libopus", 48000),
    ],
)
def test_stereo_at_any_rate_gives_the_mean_of_its_channels(container, codec, rate):
    samples = decode(encoded([tone(1, rate), tone(1, rate, 1000)], rate, container, codec), 10)
    assert abs(len(samples) - SAMPLE_RATE) < 1000
    amplitudes = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    np.testing.assert_allclose(amplitudes[[220, 500]], 0.25, atol=0.02)


def test_bad_files_are_refused_by_name(tmp_path):
    (tmp_path / "other.wav").write_bytes(whole := encoded([tone(3, 8000)], 8000))
    flac = bytearray(encoded([np.random.default_rng(0).uniform(-1, 1, 24000)], 16000, "flac", "flac"))
    flac[30000:34000] = bytes(4000)
    for data, reason in [
        (whole, "AUDIO_TOO_LONG"),
        (b"", "INVALID_AUDIO"),
        (b"no sound at all", "INVALID_AUDIO"),
        (whole[:30], "INVALID_AUDIO"),
        (bytes(flac), "INVALID_AUDIO"),
        (encoded([np.full(800, np.nan)], 16000), "INVALID_AUDIO"),
        (encoded([tone(1, 8000)], 8000, "au", "pcm_s16be"), "INVALID_AUDIO"),
        (f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode(), "INVALID_AUDIO"),
    ]:
        with pytest.raises(InvalidArgument) as caught:
            decode(data, 2)
        assert caught.value.reason == reason


@pytest.mark.parametrize(("bins", "seconds"), [(80, 2), (128, 31)])
def test_the_spectrogram_is_transformers(bins, seconds):
    samples = (tone(seconds, SAMPLE_RATE) + np.random.default_rng(0).normal(0, 0.01, seconds * SAMPLE_RATE)).astype(
        "f4"
    )
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    truth = transformers.WhisperFeatureExtractor(bins)(samples, sampling_rate=SAMPLE_RATE, **whole).input_features[0]
    np.testing.assert_allclose(log_mel(samples, bins, 3000).T, truth, atol=2e-4)


def test_the_rules_for_timestamps_are_transformers():
    settings = transformers.GenerationConfig(eos_token_id=8, no_timestamps_token_id=11, max_initial_timestamp_index=3)
    truth, random = transformers.WhisperTimeStampLogitsProcessor(settings, 1), torch.Generator().manual_seed(0)
    ids = {"transcribe_id": 9, "translate_id": 9, "previous_id": 10, "end_id": 8, "no_timestamps_id": 11}
    speech = Speech(language_ids={}, language_names={}, latest_first_timestamp=3, blank_ids=(), **ids)
    for _ in range(20):
        tokens = []
        while len(tokens) < 10:
            logits = 3 * torch.randn(30, generator=random)
            expected = truth(torch.tensor([[9, *tokens]]), logits[None].clone())[0]
            _apply_rules(speech, [9], tokens, logits)
            assert logits.equal(expected)
            tokens.append(int(logits.argmax()))


def test_subtitles():
    segments = [Segment(0.0, 2.5, " One <b>\n\ntwo"), Segment(3599.98, 3600.0, " a --> b")]
    assert subtitles(segments, vtt=False) == (
        "1\n00:00:00,000 --> 00:00:02,500\nOne <b> two\n\n2\n00:59:59,980 --> 01:00:00,000\na -> b\n\n"
    )
    assert subtitles(segments[:1], vtt=True) == "WEBVTT\n\n00:00:00.000 --> 00:00:02.500\nOne &lt;b> two\n\n"
