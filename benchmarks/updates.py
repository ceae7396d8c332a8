"""How long a whole update takes from a trainer on the same machine. Prints one JSON line for each.

python -m benchmarks.updates [SHAPE] [--device cuda] [--build JSON] [--via cuda_ipc,cuda_ipc,shared_memory]
"""

import argparse
import json
import tempfile
import time
from typing import Any

import torch

import enginehouse
from benchmarks import peers

PROMPT = list(range(3, 67))


@torch.no_grad()
def train(model: Any) -> None:
    for tensor in model.parameters():
        tensor.add_(torch.randn_like(tensor), alpha=0.005)


@torch.no_grad()
def logprobs(model: Any) -> torch.Tensor:
    tokens = torch.tensor(PROMPT, device=model.device)
    found: torch.Tensor = model(tokens[None]).logits[0, :-1].float().log_softmax(-1)
    return found.gather(1, tokens[1:, None])[:, 0].cpu()


def served_logprobs(client: enginehouse.Client) -> torch.Tensor:
    result = client.generate("policy", PROMPT, max_tokens=1, prompt_logprobs=0)
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1 - len(PROMPT) :]])


def measure(client: enginehouse.Client, model: Any, via: str) -> dict[str, Any]:
    train(model)
    expected, state = logprobs(model), model.state_dict()
    before, started = served_logprobs(client), time.perf_counter()
    client.update_weights("policy", state, whole=True, via=via)
    seconds = time.perf_counter() - started
    gaps = [round((found - expected).abs().mean().item(), 4) for found in (before, served_logprobs(client))]
    gigabytes = round(sum(tensor.nbytes for tensor in state.values()) / 1e9, 3)
    return {"via": via, "seconds": round(seconds, 3), "gigabytes": gigabytes, "logprob_gap_before_and_after": gaps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--build", type=json.loads, default={})
    parser.add_argument("--via", default="cuda_ipc,cuda_ipc,cuda_ipc,shared_memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, enginehouse.local(home) as client:
        job = client.build(f"random:{arguments.shape}", "policy", verify=False, max_seq_len=1024, **arguments.build)
        model = peers.random_model(arguments.shape, arguments.device)
        job.wait()
        client.load("policy", device=arguments.device, kv_cache_tokens=8192, max_batch_size=8, max_num_tokens=256)
        for via in arguments.via.split(","):
            print(json.dumps(measure(client, model, via)), flush=True)


if __name__ == "__main__":
    main()
