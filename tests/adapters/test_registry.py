"""The front's bookkeeping, on a real store and without a worker."""

import asyncio
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from runtime_service.adapters.local_files import LocalFiles
from runtime_service.adapters.registry import AdapterRegistry
from runtime_service.models.instance import ModelInstance
from service_core.errors import DataLoss, Unavailable
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.pools import Pool
from tests.adapters.peft_models import ENABLED


@pytest.fixture
def store(client, tmp_path):
    return Store(str(client.home / "store"), tmp_path / "cache")


@pytest.fixture
def name(serve):
    return serve("llama", **ENABLED).name


@pytest.fixture
def instance(store, name, tmp_path):
    return ModelInstance.fetch(store, store.artifacts.get(name), LoadOptions(), tmp_path)


@pytest.fixture
def tables(client, name):
    return [client.put_prompt_table(name, f"local-{n}", np.full((1, 64), n, np.float32)) for n in range(4)]


def test_local_files_go_oldest_first_and_never_while_pinned(store, instance, tables, tmp_path):
    async def scenario():
        files = LocalFiles(store, None, tmp_path / "files", max_bytes=2 * tables[0].size)
        pins = []
        for table in tables:
            pins.append(await files.pin(instance, table.digest, table.size))
            if table is not tables[0]:
                pins[-1][1]()
        assert [Path(file.path).exists() for file, _ in pins] == [True, False, False, True]
        files.discard(lambda key: True)
        assert list((tmp_path / "files").iterdir()) == [Path(pins[0][0].path)]
        pins[0][1]()
        with pytest.raises(DataLoss):
            await files.pin(instance, "sha256:" + "0" * 64, 1)
        assert not list((tmp_path / "files").iterdir())

    asyncio.run(scenario())


def test_a_replica_behind_a_swap_holds_back_adapters_of_the_new_weights(store, name, tables, instance, tmp_path):
    async def scenario():
        record = await Pool(store, "default").read(name)
        kept = replace(record.adapters["local-0"], weights_digest="earlier weights")
        new = replace(kept, weights_digest="next weights", update_time=datetime.now(timezone.utc))
        pool = Pool(store, "lagging")
        pool.records[name] = replace(record, artifact="next@sha256:" + "1" * 64, adapters={"kept": kept, "new": new})
        registry = AdapterRegistry(store, pool, None, tmp_path)
        assert (await registry.pin(name, instance, "prompt_table", "kept")).digest == tables[0].digest
        with pytest.raises(Unavailable, match="being swapped"):
            await registry.pin(name, instance, "prompt_table", "new")

        # On the same weights, an adapter that only the next artifact's limits allow waits for it too.
        manifest = instance.artifact.manifest
        lower = replace(manifest, limits=replace(manifest.limits, max_virtual_tokens=0))
        instance.artifact = replace(instance.artifact, manifest=lower)
        with pytest.raises(Unavailable, match="being swapped"):
            await AdapterRegistry(store, pool, None, tmp_path / "fresh").pin(name, instance, "prompt_table", "kept")

    asyncio.run(scenario())
