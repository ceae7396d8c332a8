"""Sequences as the output tensors of TensorRT-LLM's `ensemble` model."""

from collections.abc import Collection

import numpy as np

from runtime_service.api.transcripts import Transcript
from runtime_service.api.triton.tensors import Array, padded, stack_logits
from runtime_service.requests.outputs import Delta, Extras

_PADDING_INDEX = -1


def outputs_of(
    groups: list[list[Delta]], echoes: list[str], asked: Collection[str], transcript: Transcript
) -> dict[str, Array]:
    """Each group holds sequences of one prompt, and has a row of its own, padded to the widest."""
    shape = len(groups), max(map(len, groups))
    rows = [group + [Delta(group[0].request_id, _PADDING_INDEX, [])] * (shape[1] - len(group)) for group in groups]
    sequences = [each for row in rows for each in row]
    texts = np.full(shape, "", object)
    for target, echo, group in zip(texts, echoes, groups, strict=True):
        target[: len(group)] = [echo + each.text for each in group]
    outputs: dict[str, Array] = {
        # The real ensemble answers one prompt at a time and, against its own config, leaves out the batch's axis.
        # Its clients read `text_output[0]`.
        "text_output": texts if len(rows) > 1 else texts[0],
        "batch_index": _column([each.request_id for each in sequences]),
        "sequence_index": _column([each.index for each in sequences]),
    }
    if "return_log_probs" in asked:
        table = padded(len(sequences), max(len(_extras(each).logprobs) for each in sequences))
        for target, each in zip(table, sequences, strict=True):
            target[: len(_extras(each).logprobs)] = [entry.logprob for entry in _extras(each).logprobs]
        sums = [_extras(transcript.so_far(each)).cumulative_logprob or 0.0 for each in sequences]
        outputs["output_log_probs"] = table.reshape(*shape, table.shape[1])
        outputs["cum_log_probs"] = np.array(sums, np.float32).reshape(shape)
    if "return_generation_logits" in asked:
        logits = stack_logits([_extras(each).generation_logits for each in sequences])
        outputs["generation_logits"] = logits.reshape(*shape, *logits.shape[1:])
    if "return_context_logits" in asked:
        firsts = [transcript.sequences(row[0].request_id)[0] for row in rows]
        outputs["context_logits"] = stack_logits([_extras(first).context_logits for first in firsts])
    if "return_num_output_tokens" in asked:
        outputs["num_output_tokens"] = _column([len(each.token_ids) for each in sequences])
    summaries = transcript.summaries
    if "return_num_input_tokens" in asked and all(row[0].request_id in summaries for row in rows):
        outputs["num_input_tokens"] = _column([summaries[each.request_id].prompt_tokens for each in sequences])
    return outputs


def _column(values: list[int]) -> Array:
    return np.array(values, np.int32)[:, None]


def _extras(delta: Delta) -> Extras:
    return delta.extras or Extras()
