"""How a request's options and the model's defaults combine."""

import math
import subprocess
import sys

import msgspec
import pytest

import enginehouse
from enginehouse.encoding import encode_request
from enginehouse.v1 import generation_pb2, load_options_pb2
from model_executors.protocol import Decoding
from model_formats.generation_defaults import GenerationDefaults
from model_formats.text.tokenizer import Tokenizer
from runtime_service.requests.decoding import Situation, resolve
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import DECLARED, Options
from service_core.errors import InvalidArgument, Unimplemented
from service_core.options.load import LoadOptions
from service_core.rpc.messages import to_struct
from tests.support.tiny_tokenizers import write_byte_level

SUMMARISER = {"end_ids": (2,), "forced_first_id": 0, "forced_last_id": 2, "max_length": 42, "min_length": 6}
SUMMARISER |= {"beam_width": 4, "length_penalty": 2.0, "early_stopping": "first", "no_repeat_ngram_size": 3}
FLOATS = [field.name for field in generation_pb2.GenerationOptions.DESCRIPTOR.fields if field.type == field.TYPE_DOUBLE]


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_level(folder, 320)

    def decoding(model=None, prompt_length=1, **options):
        defaults = GenerationDefaults(**model or {})
        situation = Situation(
            defaults=defaults,
            tokenizer=decoding.tokenizer,
            vocab_size=320,
            beam_width=defaults.beam_width,
            prompt_length=prompt_length,
            room=100,
        )
        return resolve(to_struct(encode_request("model", "text", **options), Request).options, situation)

    decoding.tokenizer = Tokenizer(folder)
    return decoding


@pytest.mark.parametrize(
    ("message", "struct"),
    [
        (generation_pb2.GenerationOptions, Options),
        (generation_pb2.Request, Request),
        (load_options_pb2.LoadOptions, LoadOptions),
    ],
)
def test_every_field_of_the_contract_is_read(message, struct):
    assert set(message.DESCRIPTOR.fields_by_name) == set(struct.__struct_fields__) - {"texts"}


@pytest.mark.parametrize("name", [name for name, option in DECLARED.items() if option.from_model])
def test_an_option_that_takes_the_models_default_has_one(name):
    assert name in GenerationDefaults.__struct_fields__


def test_one_declaration_takes_an_option_from_the_caller_to_the_executor():
    program = """
import msgspec, typing
from model_executors import protocol
from model_executors.options import Fraction, Option
from model_formats.generation_defaults import GenerationDefaults

class Decoding(protocol.Decoding, frozen=True, kw_only=True):
    typical_p: typing.Annotated[float, Option(Fraction, "sampling")] = 1.0

protocol.Decoding = Decoding
from runtime_service.requests.decoding import Situation, resolve
from runtime_service.requests.options import Options
from service_core.options.validation import checked

sizes = dict(vocab_size=9, beam_width=1, prompt_length=1, room=9)
situation = Situation(defaults=GenerationDefaults(), tokenizer=None, **sizes)
for given in ({}, {"typical_p": 0.5}, {"typical_p": 2}, {"typical_p": 0.5, "beam_width": 2}):
    try:
        decoding = resolve(checked(given, Options), situation)
        print(decoding.typical_p, decoding.temperature)
    except Exception as error:
        print(error)
"""
    unset, sampled, too_high, beams = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert (unset, sampled) == ("1.0 0.0", "0.5 1.0")
    assert too_high.startswith("typical_p cannot be 2")
    assert beams.endswith("cannot be combined with typical_p")


def test_a_field_of_a_newer_contract_is_refused():
    options = generation_pb2.GenerationOptions.FromString(b"\xb8\x3e\x01")
    with pytest.raises(Unimplemented, match="field 999"):
        to_struct(generation_pb2.Request(options=options), Request)


def test_options_reach_the_executor_unchanged(decoding):
    given = {"max_tokens": 9, "min_tokens": 2, "end_ids": (4, 5), "pad_id": 3, "stop_sequences": ((6, 7),), "n": 2}
    given |= {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "min_p": 0.1, "seed": 2**64 - 1, "forced_first_id": 0}
    given |= {"top_p_decay": 0.9, "top_p_min": 0.2, "top_p_reset_id": 0, "repetition_penalty": 1.2}
    given |= {"presence_penalty": -0.3, "frequency_penalty": 0.4, "prompt_ignore_length": 2, "draft_tokens": (1, 2)}
    given |= {"no_repeat_ngram_size": 2, "bad_sequences": ((8,),), "logit_bias": ((9, -1.5),), "priority": -4}
    given |= {"logits_processors": ("a",), "logprobs": 0, "prompt_logprobs": 3, "deadline_seconds": 2.5}
    given |= {"context_logits": True, "generation_logits": True}
    assert decoding(**given) == Decoding(**given)
    beams = {"beam_widths": (2, 3), "beam_diversity_rate": 0.5, "length_penalty": 0.0, "early_stopping": "never"}
    assert decoding(**beams) == Decoding(max_tokens=100, beam_width=3, **beams)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({}, {}, {}),
        ({}, {"max_tokens": 5000}, {}),
        ({}, {"seed": 3}, {}),
        ({"temperature": 0.6, "top_k": 50}, {}, {}),
        ({"top_k": 50}, {"top_p": 0.9, "seed": 0}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9}),
        ({"sample": True, "temperature": 0.6, "top_k": 50}, {"top_k": 0, "seed": 0}, {"temperature": 0.6}),
        ({"sample": True, "top_p": 0.9}, {"temperature": 0, "top_k": 5}, {}),
        ({"sample": True}, {"top_k": 1}, {}),
        ({"sample": True}, {"beam_width": 2, "temperature": 1.0}, {"beam_width": 2}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.0}, {}),
        ({"end_ids": (2,), "min_tokens": 4}, {"ignore_eos": True}, {}),
        ({"max_tokens": 8}, {"min_tokens": 20}, {"max_tokens": 20, "min_tokens": 20}),
        ({"suppressed_ids": (7,)}, {"logit_bias": {9: -math.inf}}, {"bad_sequences": ((7,), (9,))}),
        ({"beam_width": 4}, {"stop": ["x"]}, {}),
        ({"beam_width": 4}, {"temperature": 0.5, "seed": 0}, {"temperature": 0.5}),
        ({"beam_width": 4}, {"temperature": 0}, {"beam_width": 4}),
    ],
)
def test_defaults(decoding, model, options, expected):
    assert decoding(model, **options) == Decoding(**{"max_tokens": 100, **expected})


def test_a_summariser_keeps_its_own_settings(decoding):
    kept = {name: value for name, value in SUMMARISER.items() if not name.endswith("_length")}
    own = Decoding(max_tokens=41, min_tokens=5, **kept)
    assert decoding(SUMMARISER) == own
    replace = msgspec.structs.replace
    assert decoding(SUMMARISER, 3) == replace(own, max_tokens=39, min_tokens=3, forced_first_id=None)
    assert decoding(SUMMARISER, max_tokens=2) == replace(own, max_tokens=2, min_tokens=2)
    assert decoding(SUMMARISER, end_ids=[5]) == replace(own, end_ids=(5,), forced_last_id=None)


def test_unseeded_requests_draw_different_numbers(decoding):
    assert len({decoding(temperature=1).seed for _ in range(20)}) == 20


def test_a_bad_word_is_banned_with_and_without_its_space(decoding):
    spellings = {decoding.tokenizer.decode(list(ids)) for ids in decoding(bad_words=["the"]).bad_sequences}
    assert spellings == {"the", " the"}


def test_a_model_cannot_ban_its_own_end_token(decoding):
    model = {"end_ids": (2,), "bad_sequences": ((2,), (3,), (2, 3))}
    assert decoding(model).bad_sequences == ((3,), (2, 3))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", FLOATS)
def test_numbers_must_be_finite(decoding, name, value):
    with pytest.raises(InvalidArgument, match=f"{name} .* finite"):
        decoding(**{name: value})


@pytest.mark.parametrize(
    "options",
    [
        *({name: 0} for name in ("max_tokens", "top_p", "n", "beam_width", "repetition_penalty", "deadline_seconds")),
        *({name: -1} for name in ("min_tokens", "temperature", "top_k", "logprobs", "no_repeat_ngram_size", "pad_id")),
        *({name: [320]} for name in ("end_ids", "decoder_prefix", "draft_tokens")),
        *({name: [[]]} for name in ("stop_sequences", "bad_sequences")),
        *({name: [""]} for name in ("stop", "bad_words", "choices")),
        {"bad_words": ["x" * 1000] * 70},
        {"choices": ["x" * 10**6] * 5},
        {"stop_sequences": [[5] * 2000] * 40},
        {"bad_sequences": [[5] * 200] * 2000},
        {"top_p": 1.5},
        {"beam_diversity_rate": -0.5},
        {"priority": 1001},
        {"logit_bias": {320: 1}},
        {"logit_bias": {3: math.nan}},
        {"early_stopping": "soon"},
        {"json_schema": "{"},
        {"min_tokens": 5, "max_tokens": 4},
        {"regex": "a", "choices": ["b"]},
        {"regex": "a", "min_tokens": 3},
        {"beam_width": 2, "n": 3},
        {"beam_width": 2, "beam_widths": [3]},
        {"beam_width": 2, "top_p": 0.5, "stop": ["x"], "regex": "a", "draft_tokens": [1]},
    ],
    ids=lambda options: "+".join(options),
)
def test_refusals_name_their_fields(decoding, options):
    with pytest.raises(InvalidArgument) as caught:
        decoding(**options)
    assert all(name in caught.value.message for name in options)


@pytest.mark.parametrize("name", ["max_completion_tokens", "max_new_tokens", "max_token"])
def test_another_name_for_an_option_points_to_the_right_one(name):
    with pytest.raises(enginehouse.Error, match="Did you mean `max_tokens`"):
        encode_request("model", "text", **{name: 5})
