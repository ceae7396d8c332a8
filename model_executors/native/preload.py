"""Importing this does what every load on a GPU would do first, without touching CUDA. It is for a fork server."""

import importlib

import torch

if torch.version.cuda:
    importlib.import_module("model_executors.native.kernels.triton.dispatch")
    # Part of the name of every compiled kernel. It hashes Triton's whole library.
    importlib.import_module("triton.runtime.cache").triton_key()
