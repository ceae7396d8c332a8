"""The tensors of TensorRT-LLM's `ensemble` model: `text_input` in, `text_output` out."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from model_executors.options import MAX_WORD_CHARACTERS
from runtime_service.api.transcripts import Transcript
from runtime_service.api.triton.ensemble_outputs import outputs_of
from runtime_service.api.triton.rows import ANY, Row, Spec
from runtime_service.api.triton.tensors import Array, bad_tensor
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.outputs import Delta

_RESPONSE_COST = 16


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
            options["decoder_prefix"] = self._instance.tokenizer.encode_words((prefix,))[0]
        fields = {"text": row.one("text_input"), "prompt_embeddings": self._table(row), "options": options}
        return fields | {"joins_prompt": self._echoes_prompt(row)}

    def answer(self, transcript: Transcript) -> dict[str, Array]:
        return self._outputs([transcript.sequences(row.index) for row in self._rows], transcript)

    def cost(self, batch: list[Delta], transcript: Transcript) -> int:
        """That of `updates`. Each response has several tensors."""
        return sum(_RESPONSE_COST + delta.cost for delta in batch)

    def updates(self, batch: list[Delta], transcript: Transcript) -> Iterator[dict[str, Array]]:
        """A response for each sequence's new text, and one for all the beams of a prompt."""
        for delta in batch:
            if not self.whole:
                yield self._outputs([[delta]], transcript)
            elif delta.summary:
                sequences = transcript.sequences(delta.request_id)
                beams = self._rows[delta.request_id].one("beam_width", 1) > 1
                for group in [sequences] if beams else [[sequence] for sequence in sequences]:
                    yield self._outputs([group], transcript)

    def _outputs(self, groups: list[list[Delta]], transcript: Transcript) -> dict[str, Array]:
        rows = [self._rows[group[0].request_id] for group in groups]
        asked = {name for name in rows[0].arrays if name.startswith("return_") and any(row.one(name) for row in rows)}
        if not self.whole and not (groups[0][0].extras and groups[0][0].extras.context_logits):
            asked.discard("return_context_logits")
        echoes = [row.one("text_input") if self._echoes_prompt(row) else "" for row in rows]
        return outputs_of(groups, echoes, asked, transcript)

    def _echoes_prompt(self, row: Row) -> bool:
        return self._echoes and not row.one("exclude_input_in_output", True)

    def _bias(self, row: Row) -> dict[int, float]:
        words, weights = row.all("embedding_bias_words"), row.all("embedding_bias_weights")
        if len(words) != len(weights):
            raise bad_tensor("embedding_bias_weights", "needs one value for each of `embedding_bias_words`")
        _check_short("embedding_bias_words", words)
        bias: dict[int, float] = defaultdict(float)
        spellings = self._instance.tokenizer.encode_words(tuple(words)) if words else ()
        for token_ids, weight in zip(spellings, weights, strict=True):
            for token_id in token_ids:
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
    if sum(map(len, texts)) > MAX_WORD_CHARACTERS:
        raise bad_tensor(name, f"has over {MAX_WORD_CHARACTERS} characters for one prompt")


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
