"""Files become samples, samples a spectrogram, and tokens segments."""

import asyncio
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from builder_service.job.fetch import fetch_inputs
from builder_service.queue.builds import Submission
from builder_service.sources.speech import _speech
from model_executors.native.speech.timestamps import _apply_rules
from model_executors.protocol import Rows, TensorFile
from model_formats.families.hf_config import HfConfig
from model_formats.speech import SAMPLE_RATE, Speech, log_mel
from runtime_service.api.http.audio import subtitles
from runtime_service.media import sound
from runtime_service.media.sound_child import decode
from runtime_service.requests.outputs import Segment
from runtime_service.requests.recordings import cut_segments
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.options.build import BuildOptions
from service_core.progress import no_progress
from service_core.rpc.caller import CALLER, Caller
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


@pytest.mark.parametrize(
    ("container", "codec"),
    [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("ipod", "aac"), ("webm", "libopus")],
)
def test_a_file_that_is_cut_short_is_refused_and_one_that_was_streamed_is_not(container, codec):
    noise = [np.random.default_rng(0).uniform(-0.5, 0.5, 3 * 16000)]
    options = {"movflags": "frag_keyframe+empty_moov"} if container == "ipod" else {}
    whole = encoded(noise, 16000, container, codec, **options)
    with pytest.raises(InvalidArgument, match="shorter than its headers say"):
        decode(whole[: len(whole) * 4 // 5], 10)
    streamed = encoded(noise, 16000, container, codec, seekable=False, **options)
    for data in (whole, streamed):
        assert 3 <= len(decode(data, 10)) / SAMPLE_RATE < 3.2


@pytest.mark.parametrize(
    ("container", "codec", "options", "mark", "after"),
    [
        ("wav", "pcm_s16le", {"rf64": "always"}, b"data", 9000),
        ("flac", "flac", {}, b"\xff\xf8", 0),
        ("ogg", "libopus", {}, b"OggS", 3),
        ("ogg", "libopus", {}, b"OggS", 20),
        ("ipod", "aac", {"movflags": "frag_keyframe+empty_moov", "frag_duration": "500000"}, b"moof", 16),
        ("webm", "libopus", {"seekable": False}, b"\x1f\x43\xb6\x75", 3000),
    ],
)
def test_a_cut_that_ffmpeg_passes_over_is_refused(container, codec, options, mark, after):
    whole = encoded([tone(3, 16000)], 16000, container, codec, **options)
    assert len(decode(whole, 10)) >= 3 * SAMPLE_RATE
    with pytest.raises(InvalidArgument, match="shorter than its headers say"):
        decode(whole[: whole.rindex(mark, 0, len(whole) * 4 // 5) + after], 10)


@pytest.mark.parametrize("stated", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_of_unknown_length_is_heard_whole(stated):
    header, name, rest = encoded([tone(1, 16000)], 16000).partition(b"data")
    assert len(decode(header + name + stated.to_bytes(4, "little") + rest[4:], 10)) == SAMPLE_RATE


def test_segments_end_at_the_stop_string():
    segments = [Segment(0, 1, " One."), Segment(1, 2, " Two words."), Segment(2, 3, " Three words.")]
    assert cut_segments(segments, " words") == [segments[0], Segment(1, 2, " Two")]
    assert cut_segments(segments, ". Two") == [Segment(0, 1, " One")]
    assert cut_segments(segments, " Two") == segments[:1]


def test_a_tenant_that_floods_the_decoders_leaves_others_their_turn_and_their_share(monkeypatch, tmp_path):
    asked = []

    async def decode_an_hour(self, order):
        asked.append(order.data)
        await asyncio.sleep(0)
        return sound.Sound(Rows(TensorFile("", order.path), 3600 * 100), 3600 * SAMPLE_RATE)

    async def read(tenant):
        CALLER.set(Caller(tenant=tenant))
        return await sounds.read(tenant.encode(), 80, 3000, tmp_path, held)

    async def flood():
        first = await asyncio.gather(*map(read, ["a"] * 60 + ["b"]), return_exceptions=True)
        return first, await asyncio.gather(read("a"), read("c"), return_exceptions=True)

    monkeypatch.setattr(sound.Sounds, "_ask", decode_an_hour)
    sounds = sound.Sounds()
    with contextlib.ExitStack() as held:
        first, (refused, taken) = asyncio.run(flood())
    assert asked.index(b"b") <= 16
    assert (type(first[-1]), refused.reason, type(taken)) == (sound.Sound, "QUEUE_FULL", sound.Sound)


@pytest.mark.parametrize(
    ("model_type", "file", "settings", "complaint"),
    [
        ("whisper", "preprocessor_config.json", {"sampling_rate": 8000}, "sampling_rate=8000"),
        ("whisper", "processor_config.json", {"feature_extractor": {"n_fft": 512}}, "n_fft=512"),
        ("whisper", "preprocessor_config.json", transformers.WhisperFeatureExtractor().to_dict(), None),
        ("t5", "preprocessor_config.json", {"sampling_rate": 8000}, None),
    ],
)
def test_another_spectrogram_is_refused_by_name(model_type, file, settings, complaint, tmp_path):
    (source := tmp_path / "source").mkdir()
    (tmp_path / "job").mkdir()
    for name, values in {"config.json": {"model_type": model_type}, file: settings, "model.safetensors": {}}.items():
        (source / name).write_text(json.dumps(values))
    job = SimpleNamespace(
        submission=Submission(source=str(source), revision="", name="a:b", options=BuildOptions(), priority=0),
        order=SimpleNamespace(cache_folder=tmp_path / "cache", allowed_roots=[tmp_path], allowed_buckets=()),
        store=None,
        folder=tmp_path / "job",
        progress=no_progress,
        log=print,
    )
    with pytest.raises(InvalidArgument, match=complaint) if complaint else contextlib.nullcontext():
        assert not Path(fetch_inputs(job)["source"].path, file).exists(), "it would change the digests of 0.1"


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


@pytest.mark.parametrize(
    ("settings", "language"),
    [
        ({}, "de"),
        ({"forced_decoder_ids": [[1, None]]}, None),
        ({"task": "transcribe"}, None),
        ({"language": "en"}, "en"),
    ],
)
def test_a_models_own_language_is_found_as_transformers_finds_it(settings, language):
    names = ["en", "de", "transcribe", "translate", "startofprev", "endoftext", "notimestamps"]
    tokenizer = SimpleNamespace(get_vocab=lambda: {f"<|{name}|>": token for token, name in enumerate(names)})
    config = HfConfig({"forced_decoder_ids": [[1, 1], [2, 2]]})
    assert _speech(HfConfig(settings), config, tokenizer, 51865).language == language


def test_a_models_settings_for_its_windows_are_kept_or_refused_by_name():
    names = ["transcribe", "translate", "startofprev", "endoftext", "notimestamps"]
    tokenizer = SimpleNamespace(get_vocab=lambda: {f"<|{name}|>": token for token, name in enumerate(names)})
    settings = HfConfig({"return_timestamps": True, "condition_on_prev_tokens": False, "logprob_threshold": None})
    assert _speech(settings, settings, tokenizer, 9).timestamps and not settings.complaints
    for name, value in {
        "compression_ratio_threshold": 1.35,
        "logprob_threshold": 0,
        "condition_on_prev_tokens": True,
    }.items():
        settings = HfConfig({name: value})
        assert not _speech(settings, settings, tokenizer, 9).timestamps
        assert name in settings.complaints[0]


def test_without_its_library_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sound.Sounds, "library", "not_installed")
    with pytest.raises(FailedPrecondition, match=r"enginehouse\[speech\]"):
        asyncio.run(sound.Sounds().read(b"", 80, 3000, tmp_path, contextlib.ExitStack()))


def test_a_tag_that_is_not_utf_8_changes_nothing():
    clean = encoded([tone(1, 8000)], 8000)
    assert clean.count(b"Lavf") == 1
    np.testing.assert_array_equal(decode(clean.replace(b"Lavf", b"caf\xe9"), 2), decode(clean, 2))


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_a_file_whose_channels_change_is_refused(counts):
    parts = (
        encoded([tone(1, 48000)] * count, 48000, "mp3", "libmp3lame", False, id3v2_version="0") for count in counts
    )
    with pytest.raises(InvalidArgument, match="its channels change"):
        decode(b"".join(parts), 10)
