"""The tensors of TensorRT-LLM's `ensemble` model: `text_input` in, `text_output` out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from runtime_service.api.transcripts import Spelling, Transcript
from runtime_service.api.triton.rows import ANY, Row, Spec
from runtime_service.api.triton.tensors import Array, bad_tensor, stack_logits
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.decoding import MAX_OPTION_CHARACTERS
from runtime_service.requests.outputs import Delta, Extras


class Ensemble:
    prompts = "text_input"
    inputs: ClassVar = {
        "text_input": Spec("BYTES"),
        "decoder_text_input": Spec("BYTES"),
        "max_tokens": Spec("INT32", option="max_tokens"),
        "min_tokens": Spec("INT32", option="min_tokens"),
        "min_length": Spec("INT32", option="min_tokens"),
        "stream": Spec("BOOL"),
        "stop": Spec("BOOL"),
        "exclude_input_in_output": Spec("BOOL"),
        "stop_words": Spec("BYTES", ANY, "stop"),
        "bad_words": Spec("BYTES", ANY, "bad_words"),
        "end_id": Spec("INT32"),
        "pad_id": Spec("INT32"),
        "top_k": Spec("INT32"),
        "top_p": Spec("FP32"),
        "temperature": Spec("FP32"),
        "seed": Spec("UINT64", option="seed"),
        "random_seed": Spec("UINT64", option="seed"),
        "num_return_sequences": Spec("INT32", option="n"),
        "beam_width": Spec("INT32", option="beam_width"),
        **{f"{kind}_penalty": Spec("FP32", option=f"{kind}_penalty") for kind in ("length", "repetition")},
        **{f"{kind}_penalty": Spec("FP32", option=f"{kind}_penalty") for kind in ("presence", "frequency")},
        "embedding_bias_words": Spec("BYTES", ANY),
        "embedding_bias_weights": Spec("FP32", ANY),
        "guided_decoding_guide_type": Spec("BYTES"),
        "guided_decoding_guide": Spec("BYTES"),
        "prompt_embedding_table": Spec("FP16", (-1, -1)),
        "prompt_vocab_size": Spec("INT32"),
        # Upstream keys its prefix cache on this; here the table's content does that.
        "prompt_table_extra_id": Spec("UINT64"),
        "lora_task_id": Spec("UINT64"),
        "lora_weights": Spec("FP16", (-1, -1)),
        "lora_config": Spec("INT32", (-1, -1)),
        "return_log_probs": Spec("BOOL"),
        "return_context_logits": Spec("BOOL", option="context_logits"),
        "return_generation_logits": Spec("BOOL", option="generation_logits"),
        "return_num_input_tokens": Spec("BOOL"),
        "return_num_output_tokens": Spec("BOOL"),
        "return_perf_metrics": Spec("BOOL"),
    }
    outputs: ClassVar = {
        "text_output": Spec("BYTES", ANY),
        "batch_index": Spec("INT32"),
        "sequence_index": Spec("INT32"),
        "cum_log_probs": Spec("FP32", ANY),
        "output_log_probs": Spec("FP32", (-1, -1)),
        "context_logits": Spec("FP32", (-1, -1)),
        "generation_logits": Spec("FP32", (-1, -1, -1)),
        "num_input_tokens": Spec("INT32"),
        "num_output_tokens": Spec("INT32"),
    }

    def __init__(self, rows: list[Row], instance: ModelInstance, on_stream: bool) -> None:
        streams = {row.one("stream", False) for row in rows}
        if len(streams) > 1 or (True in streams and not on_stream):
            raise bad_tensor("stream", "must be the same for every prompt, and can be true only on ModelStreamInfer")
        # Beams are known only when they are final.
        self.whole = False in streams or any(row.one("beam_width", 1) > 1 for row in rows)
        self._echoes = False in streams and not instance.spec.decoder.cross_attention
        self._rows = rows
        self._instance = instance
        self._table_bytes: dict[int, bytes] = {}

    def request(self, row: Row) -> dict[str, Any]:
        if row.one("return_perf_metrics"):
            raise bad_tensor("return_perf_metrics", "is not supported; read the runtime's Prometheus metrics")
        width = row.one("beam_width", 1)
        options = {"beam_width": 1, "n": width, **row.options(), **_special_ids(row), **_guide(row)}
        options["logit_bias"] = self._bias(row)
        if row.one("return_log_probs"):
            options["logprobs"] = 0
        if prefix := row.one("decoder_text_input"):
            _check_short("decoder_text_input", [prefix])
            options["decoder_prefix"] = self._instance.tokenizer.encode(prefix, add_special_tokens=False)
        return {"text": row.one("text_input"), "prompt_embeddings": self._table(row), "options": options}

    def answer(self, transcript: Transcript) -> dict[str, Array]:
        return self._outputs([each for row in self._rows for each in transcript.sequences(row.index)], transcript)

    def updates(self, batch: list[Delta], transcript: Transcript) -> Iterator[dict[str, Array]]:
        """A response for each sequence's new text, and one for all the beams of a prompt."""
        for delta in batch:
            if not self.whole:
                yield self._outputs([delta], transcript)
            elif delta.summary:
                sequences = transcript.sequences(delta.request_id)
                beams = self._rows[delta.request_id].one("beam_width", 1) > 1
                for group in [sequences] if beams else [[sequence] for sequence in sequences]:
                    yield self._outputs(group, transcript)

    def _outputs(self, sequences: Sequence[Delta], transcript: Transcript) -> dict[str, Array]:
        outputs: dict[str, Array] = {
            "text_output": np.array([self._text(each) for each in sequences], object),
            "batch_index": np.array([[each.request_id] for each in sequences], np.int32),
            "sequence_index": np.array([[each.index] for each in sequences], np.int32),
        }
        indexes = list(dict.fromkeys(each.request_id for each in sequences))
        asked = {name for name in self._rows[0].arrays if name.startswith("return_")}
        asked = {name for name in asked if any(self._rows[index].one(name) for index in indexes)}
        if "return_log_probs" in asked:
            outputs |= _log_probabilities(sequences, transcript)
        if "return_generation_logits" in asked:
            outputs["generation_logits"] = stack_logits([_extras(each).generation_logits for each in sequences])[None]
        if "return_context_logits" in asked and (self.whole or _extras(sequences[0]).context_logits):
            firsts = [transcript.sequences(index)[0] for index in indexes]
            outputs["context_logits"] = stack_logits([_extras(first).context_logits for first in firsts])
        if "return_num_output_tokens" in asked:
            outputs["num_output_tokens"] = np.array([[len(each.token_ids)] for each in sequences], np.int32)
        if "return_num_input_tokens" in asked and all(index in transcript.summaries for index in indexes):
            counts = [[transcript.summaries[each.request_id].prompt_tokens] for each in sequences]
            outputs["num_input_tokens"] = np.array(counts, np.int32)
        return outputs

    def _text(self, sequence: Delta) -> str:
        row = self._rows[sequence.request_id]
        if not self._echoes or row.one("exclude_input_in_output", True):
            return sequence.text
        return f"{row.one('text_input')}{Spelling(self._instance.tokenizer).gap(sequence)}{sequence.text}"

    def _bias(self, row: Row) -> dict[int, float]:
        words, weights = row.all("embedding_bias_words"), row.all("embedding_bias_weights")
        if len(words) != len(weights):
            raise bad_tensor("embedding_bias_weights", "needs one value for each of `embedding_bias_words`")
        _check_short("embedding_bias_words", words)
        bias: dict[int, float] = defaultdict(float)
        for word, weight in zip(words, weights, strict=True):
            for token_id in self._instance.tokenizer.encode(word, add_special_tokens=False):
                bias[token_id] += weight
        return bias

    def _table(self, row: Row) -> dict[str, Any] | None:
        tables, size = row.arrays.get("prompt_embedding_table"), row.one("prompt_vocab_size")
        if tables is not None and tables.ndim == 2:
            tables = tables[None]
        if tables is not None and (tables.ndim != 3 or len(tables) not in (1, row.count)):
            raise bad_tensor("prompt_embedding_table", "must have the shape [prompts, tokens, hidden size]")
        rows = 0 if tables is None else tables.shape[1]
        if size not in (None, rows):
            raise bad_tensor("prompt_vocab_size", f"is {size}, but `prompt_embedding_table` has {rows} rows")
        if tables is None:
            return None
        # Prompts that share a table share one copy of it.
        if (index := row.index % len(tables)) not in self._table_bytes:
            self._table_bytes[index] = tables[index].astype("<f4").tobytes()
        return {"dtype": "float32", "shape": tables.shape[1:], "data": self._table_bytes[index]}


def _check_short(name: str, texts: list[str]) -> None:
    if sum(map(len, texts)) > MAX_OPTION_CHARACTERS:
        raise bad_tensor(name, f"has over {MAX_OPTION_CHARACTERS} characters for one prompt")


def _extras(delta: Delta) -> Extras:
    return delta.extras or Extras()


def _log_probabilities(sequences: Sequence[Delta], transcript: Transcript) -> dict[str, Array]:
    table = np.zeros((1, len(sequences), max(len(_extras(each).logprobs) for each in sequences)), np.float32)
    sums = np.zeros((1, len(sequences)), np.float32)
    for place, each in enumerate(sequences):
        entries = _extras(each).logprobs
        table[0, place, : len(entries)] = [entry.logprob for entry in entries]
        whole = next(one for one in transcript.sequences(each.request_id) if one.index == each.index)
        sums[0, place] = sum(entry.logprob for entry in _extras(whole).logprobs)
    return {"output_log_probs": table, "cum_log_probs": sums}


def _special_ids(row: Row) -> dict[str, Any]:
    """Clients send -1, which no token has, to generate to the full length."""
    end_id, pad_id = row.one("end_id"), row.one("pad_id", -1)
    ends = {} if end_id is None else {"ignore_eos": True} if end_id == -1 else {"end_ids": [end_id]}
    return {**ends, "pad_id": None if pad_id == -1 else pad_id}


def _guide(row: Row) -> dict[str, str]:
    kind, guide = row.one("guided_decoding_guide_type", ""), row.one("guided_decoding_guide", "")
    if kind in ("json_schema", "regex"):
        return {kind: guide}
    if guide or kind not in ("", "json"):
        raise bad_tensor("guided_decoding_guide_type", "must be `json_schema` or `regex` with a guide, or `json` alone")
    return {"json_schema": '{"type": "object"}'} if kind else {}
