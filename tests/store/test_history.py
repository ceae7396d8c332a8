import asyncio
import os
from datetime import datetime, timezone

from builder_service.garbage import collect_garbage
from service_core.options.load import LoadOptions
from service_core.store import Store
from service_core.store.history import History
from service_core.store.pools import AdapterRecord, ModelRecord, Pool


def test_collection_spares_the_kept_versions_of_an_adapter_until_it_is_deleted(tmp_path):
    store = Store(str(tmp_path / "store"), tmp_path / "cache")
    pool = Pool(store, "p", History(store, "p", kept=2).note)
    for version in range(1, 6):
        (folder := tmp_path / str(version)).mkdir()
        (folder / "adapter").write_bytes(os.urandom(version))
        store.blobs.put(files := store.blobs.describe(folder), folder)
        fields = {"kind": "lora", "update_time": datetime.now(timezone.utc), "weights_digest": ""}
        adapter = AdapterRecord(digest=files[0].digest, size=version, version=version, **fields)
        asyncio.run(pool.update("m", lambda _, adapter=adapter: ModelRecord(adapters={"a": adapter})))
    assert collect_garbage(store, (), 0, dry_run=False).freed_bytes == 1 + 2
    asyncio.run(pool.update("m", lambda _: None))
    assert collect_garbage(store, (), 0, dry_run=False).freed_bytes == 3 + 4 + 5


def test_versions_that_the_first_release_loaded_are_listed_and_keep_their_numbers(tmp_path):
    history = History(Store(str(tmp_path / "store"), tmp_path / "cache"), "p", kept=5)
    old = ModelRecord(artifact="b", previous_artifact="a", previous_options=LoadOptions(lora_slots=2))
    listed = history.of_model("m", old)
    assert [(one.version, one.artifact, one.load_time) for one in listed] == [(2, "b", None), (1, "a", None)]
    history.note("m", old, new := ModelRecord(artifact="c", previous_artifact="b"))
    latest, *earlier = history.of_model("m", new)
    assert (latest.version, latest.artifact, earlier) == (3, "c", listed) and latest.load_time
