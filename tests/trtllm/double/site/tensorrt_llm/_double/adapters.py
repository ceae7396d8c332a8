"""The library's LoRA cache: by task id, with no way to replace an entry."""

import torch

from model_formats.adapters.lora import LoraModule
from model_formats.adapters.modules import ModuleKey, lora_targets
from model_formats.spec.stack import ModelSpec
from model_formats.trtllm.config import from_config
from tensorrt_llm._double.surface import SYMBOLS, check

_IDS = SYMBOLS["tensorrt_llm.lora_manager.LoraManager.LORA_MODULE_IDS"]["value"]
_NAMES = {number: name for name, number in _IDS.items()}


class LoraCache:
    def __init__(self, engine, settings):
        self._model, build = engine["pretrained_config"], engine["build_config"]
        self._plugins, self._rank = build["plugin_config"], build["lora_config"]["max_lora_rank"]
        self._targets = build["lora_config"]["lora_target_modules"]
        # Least recently used first.
        self.tasks = {}
        if self._plugins["lora_plugin"]:
            size = min(settings.max_adapter_size, self._rank) * len(self._targets) * self._model["num_hidden_layers"]
            self._capacity = settings.num_host_module_layer // size
            check(self._capacity and settings.num_device_module_layer >= size, "Not enough space for 1 max sized LoRA")

    def admit(self, request, active):
        given = request.lora_config
        if given is None or not self._plugins["lora_plugin"]:
            return None
        if given.task_id not in self.tasks:
            if given.weights is None:
                raise RuntimeError(f"LoRA task {given.task_id} not found in cache. Please send LoRA weights")
            lora = self._unpack(given.weights, given.config)
            self._make_room({other.lora_config.task_id for other in active if other.lora_config})
            self.tasks[given.task_id] = lora
        self.tasks[given.task_id] = self.tasks.pop(given.task_id)
        return self.tasks[given.task_id]

    def _make_room(self, busy):
        if len(self.tasks) >= self._capacity:
            idle = [task for task in self.tasks if task not in busy]
            check(idle, "PEFT Cache is full")
            del self.tasks[idle[0]]

    def _unpack(self, weights, config):
        check(weights.dtype == getattr(torch, self._model["dtype"]), "Expected lora weights to be the same data type")
        check(weights.dtype != torch.float32, "not support float input/output")
        spec = from_config(self._model)
        lora = {}
        for row, (number, layer, rank, dora) in zip(weights, config.tolist(), strict=True):
            name = _NAMES[number]
            check(name in self._targets, f"lora module {name} not enabled for this model")
            check(rank <= self._rank and layer < spec.num_layers, "Invalid low_rank or layer")
            outputs, inputs = lora_targets(ModelSpec(decoder=spec))[ModuleKey("decoder", layer, name)][1:]
            sizes = [rank * inputs, outputs * rank, outputs * dora]
            check(len(row) >= sum(sizes), "lora_weights has too few values")
            a, b, gain = row[: sum(sizes)].split(sizes)
            if (
                spec.layers[layer].feed_forward.gated
                and name in ("mlp_h_to_4h", "mlp_gate")
                and not {"mlp_h_to_4h", "mlp_gate"} <= {*self._targets}
            ):
                continue
            gain = gain if dora and self._plugins["dora_plugin"] else None
            lora[ModuleKey("decoder", layer, name)] = LoraModule(a.view(rank, -1), b.view(-1, rank), gain=gain)
        return lora
