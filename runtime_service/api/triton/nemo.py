"""The tensors of a model that NeMo's exporter deployed: `prompts` in, `outputs` out."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from runtime_service.api.transcripts import Transcript
from runtime_service.api.triton.rows import ANY, Row, Spec
from runtime_service.api.triton.tensors import Array, bad_tensor, stack_logits
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.outputs import Delta, Extras

_DEFAULT_OUTPUT_LEN = 64
_NO_LORA = "-1"


class Nemo:
    prompts = "prompts"
    inputs: ClassVar = {
        "prompts": Spec("BYTES"),
        "max_output_len": Spec("INT64", option="max_tokens"),
        "min_output_len": Spec("INT64", option="min_tokens"),
        "top_k": Spec("INT64"),
        "top_p": Spec("FP32"),
        "temperature": Spec("FP32"),
        "random_seed": Spec("INT64", option="seed"),
        "repetition_penalty": Spec("FP32", option="repetition_penalty"),
        "no_repeat_ngram_size": Spec("INT64", option="no_repeat_ngram_size"),
        "stop_words_list": Spec("BYTES", ANY, "stop"),
        "bad_words_list": Spec("BYTES", ANY, "bad_words"),
        "task_id": Spec("BYTES"),
        "lora_uids": Spec("BYTES", ANY),
        "output_context_logits": Spec("BOOL", option="context_logits"),
        "output_generation_logits": Spec("BOOL", option="generation_logits"),
    }
    outputs: ClassVar = {
        "outputs": Spec("BYTES"),
        "context_logits": Spec("FP32", (1, -1, -1)),
        "generation_logits": Spec("FP32", (1, -1, -1)),
    }

    def __init__(self, rows: list[Row], instance: ModelInstance, on_stream: bool) -> None:
        self.whole = not on_stream
        self._rows = rows

    @staticmethod
    def names_adapter(row: Row) -> bool:
        return bool(_lora(row) or row.one("task_id", ""))

    def request(self, row: Row) -> dict[str, Any]:
        return {
            "text": row.one("prompts"),
            "lora": _lora(row),
            "prompt_table": row.one("task_id", ""),
            "options": {"max_tokens": _DEFAULT_OUTPUT_LEN, "beam_width": 1, **row.options()},
        }

    def answer(self, transcript: Transcript) -> dict[str, Array]:
        sequences = [transcript.sequences(row.index)[0] for row in self._rows]
        outputs = {"outputs": np.array([[sequence.text] for sequence in sequences], object)}
        if len(transcript.summaries) == len(sequences):
            for name in ("context_logits", "generation_logits"):
                if any(row.one(f"output_{name}") for row in self._rows):
                    outputs[name] = stack_logits([getattr(each.extras or Extras(), name) for each in sequences])[
                        :, None
                    ]
        return outputs

    def cost(self, batch: list[Delta], transcript: Transcript) -> int:
        """That of `updates`, which repeats everything."""
        return transcript.cost + len(self._rows)

    def updates(self, batch: list[Delta], transcript: Transcript) -> Iterator[dict[str, Array]]:
        """Every prompt's text so far; the logits come with the last."""
        yield self.answer(transcript)


def _lora(row: Row) -> str:
    """NeMo's client repeats the whole batch's list of adapters in each row."""
    names = row.own("lora_uids") if "lora_uids" in row.arrays else ()
    if not len(names):
        return ""
    if len(names) not in (1, row.count):
        raise bad_tensor("lora_uids", f"has {len(names)} names; give one, or one for each of the {row.count} prompts")
    name: str = names[row.index if len(names) > 1 else 0]
    return "" if name == _NO_LORA else name
