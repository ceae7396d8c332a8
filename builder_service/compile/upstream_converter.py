"""A program that converts the folder `model` into `checkpoint` with TensorRT-LLM's own code.

Those names are fixed because its loaders guess at a model's kind from words in the path.
"""

import sys
from pathlib import Path

from tensorrt_llm import AutoModelForCausalLM, Mapping


def convert(dtype: str, tp: int, pp: int) -> None:
    Path("checkpoint").mkdir()
    for rank in range(tp * pp):
        mapping = Mapping(world_size=tp * pp, rank=rank, tp_size=tp, pp_size=pp)
        model = AutoModelForCausalLM.from_hugging_face("model", dtype, mapping, trust_remote_code=False)
        model.save_checkpoint("checkpoint", save_config=rank == 0)
        del model


if __name__ == "__main__":
    convert(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
