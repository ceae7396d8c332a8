"""docs/options.md, held true."""

import re
from pathlib import Path

from enginehouse.v1.generation_pb2 import GenerationOptions

TABLE = {
    name: {"native": native == "yes", "trtllm": trtllm == "yes"}
    for name, native, trtllm in re.findall(
        r"^\| `(\w+)` \| (yes|no) \| (yes|no) \|", (Path(__file__).parents[2] / "docs/options.md").read_text(), re.M
    )
}
# A value for each option, in the groups that need the same company.
ALONE = {
    **dict.fromkeys(("max_tokens", "min_tokens", "pad_id", "prompt_ignore_length", "no_repeat_ngram_size"), 2),
    **dict.fromkeys(("beam_width", "forced_first_id", "logprobs", "prompt_logprobs", "priority"), 2),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty", "temperature"), 0.5),
    **dict.fromkeys(("ignore_eos", "context_logits", "generation_logits"), True),
    **dict.fromkeys(("end_ids", "stop_token_ids", "decoder_prefix", "draft_tokens"), (7, 8)),
    **dict.fromkeys(("stop", "bad_words", "choices"), ("a", "b")),
    **dict.fromkeys(("stop_sequences", "bad_sequences"), ((7, 8),)),
    "logit_bias": {7: 1.0},
    "logits_processors": ["absent"],
    "json_schema": '{"type": "boolean"}',
    "regex": "ab",
    "skip_special_tokens": False,
    "deadline_seconds": 600.0,
    "truncate_prompt_tokens": 2,
    "cache_salt": "tenant",
}
SAMPLED = {"top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 3, "n": 2}
DECAYING = {"top_p_decay": 0.5, "top_p_min": 0.1, "top_p_reset_id": 7}
SEARCHED = {"length_penalty": 2.0, "early_stopping": "first", "beam_diversity_rate": 0.5}
REQUESTS = {
    **{name: {name: value} for name, value in ALONE.items()},
    **{name: {name: value, "temperature": 1.0} for name, value in SAMPLED.items()},
    **{name: DECAYING | {"temperature": 1.0, "top_p": 0.9} for name in DECAYING},
    **{name: {name: value, "beam_width": 2} for name, value in SEARCHED.items()},
    "sampled_logprobs": {"sampled_logprobs": True, "logprobs": 0},
    "beam_widths": {"beam_widths": [2, 3]},
}


def test_the_table_has_every_option():
    assert list(TABLE) == [field.name for field in GenerationOptions.DESCRIPTOR.fields]
    assert TABLE.keys() == REQUESTS.keys()


def test_each_option_is_honoured_or_refused_as_the_table_says(model):
    served = model("bart")
    requests = [{"prompt": [5, 6, 7], **options} for options in REQUESTS.values()]
    results = served.generate_many(requests, max_tokens=4, raise_errors=False)
    errors = {
        name: result.summary.error for name, result in zip(REQUESTS, results, strict=True) if result.summary.error
    }
    # The field is taken, and only the name is unknown.
    assert "not installed" in str(errors.pop("logits_processors"))
    assert errors.keys() == {name for name, row in TABLE.items() if not row[served.backend]}
    assert all(error.code.name == "UNIMPLEMENTED" and name in str(error) for name, error in errors.items())
