"""What the Gateway API Inference Extension's model server protocol asks for, under the names that it reads by default.

An endpoint picker takes one series of each metric, so these are of the whole replica, whatever models it serves.
"""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime_service.models.catalog import Models
from runtime_service.models.instance import ModelInstance


class RouterCollector(Collector):
    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        instances = [(name, one) for name in list(self._models.pool.records) for one in self._models.instances(name)]
        stats = [instance.stats for _, instance in instances]
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests queued.", sum(one.waiting for one in stats))
        yield GaugeMetricFamily("vllm:num_requests_running", "Requests in a batch.", sum(one.running for one in stats))
        caches = [one for one in stats if one.total_pages]
        usage = max((1 - one.free_pages / one.total_pages for one in caches), default=0)
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The use of the fullest KV cache, from 0 to 1.", usage)
        if caches:
            largest = max(caches, key=lambda one: one.total_pages * one.page_size)
            sizes = {"block_size": str(largest.page_size), "num_gpu_blocks": str(largest.total_pages)}
            yield _info("vllm:cache_config_info", "The pages of the largest KV cache.", sizes, 1)
        running, waiting = self._adapters(instances)
        adapters = {
            "max_lora": str(sum(one.lora_slots for one in stats)),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        yield _info("vllm:lora_requests_info", "LoRA adapters on the device, and awaited.", adapters, time.time())

    def _adapters(self, instances: list[tuple[str, ModelInstance]]) -> tuple[set[str], set[str]]:
        """As a request's `model` names them. Tenants' own are left out, since anybody may read these."""
        running, waiting = set(), set()
        for name, instance in instances:
            resident = set(instance.stats.device_adapters)
            wanted = resident | instance.worker.requested_loras()
            if wanted and (record := self._models.pool.records.get(name)):
                for adapter, stored in record.adapters_of("").items():
                    if stored.digest in resident:
                        running.add(f"{name}:{adapter}")
                    elif stored.digest in wanted:
                        waiting.add(f"{name}:{adapter}")
        return running, waiting


def _info(name: str, description: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, description, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
