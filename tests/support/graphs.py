"""CUDA graphs on the CPU."""

import torch

from model_executors.native.placement import Placement
from model_executors.native.runner.cuda_graphs import Graphs


def stand_in_for_graphs(monkeypatch):
    """It repeats the call that it saw first, with its shapes and tensors, as a graph would."""
    monkeypatch.setattr(Graphs, "run", lambda graphs, key, launch: graphs._graphs.setdefault(key, launch)())
    monkeypatch.setattr(Placement, "allows_graphs", True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
