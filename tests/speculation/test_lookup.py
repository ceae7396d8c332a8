import random
from array import array
from types import SimpleNamespace

import torch

from model_executors.native.speculation.drafter import Round, Run
from model_executors.native.speculation.prompt_lookup import PromptLookup


def looked_up(tokens, count):
    for length in (4, 3, 2):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []


def test_the_device_finds_the_latest_of_the_longest_matches(device):
    rng, job = random.Random(0), SimpleNamespace(virtual_len=0)
    known = [rng.choices(range(4), k=rng.randint(1, 40)) for _ in range(200)]
    drawn, accepted = [rng.choices(range(4), k=3) for _ in known], [rng.randint(0, 2) for _ in known]
    runs = [Run(SimpleNamespace(job=job, tokens=array("i", tokens)), 0, 0, None) for tokens in known]
    step = Round(runs, [], None, torch.tensor(drawn, device=device), torch.tensor(accepted, device=device))
    found = [[token for token in row if token >= 0] for row in PromptLookup(5).propose(step, 5).tolist()]
    assert found == [
        looked_up(old + new[: 1 + count], 5) for old, new, count in zip(known, drawn, accepted, strict=True)
    ]
