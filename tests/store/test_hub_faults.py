"""Sources on a hub that fails in the ways that the real one does."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api

from service_core.errors import PermissionDenied, Unavailable
from service_core.locations import Locations, remove_abandoned_downloads
from service_core.store import Store
from tests.store.contract import write_files
from tests.store.stand_ins import commit_of, serving_hub

FILES = {"config.json": b"{}", "generation_config.json": b'{"eos_token_id": 2}', "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub", monkeypatch) as server:
        # This process has read the variables already.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # older releases keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        server.waits = []
        clock = SimpleNamespace(monotonic=lambda: sum(server.waits), sleep=server.waits.append)
        monkeypatch.setattr("service_core.locations.hub.time", clock)
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        server.repo = tmp_path / "hub/models--team--model"
        server.commit = push(server, tmp_path / "first", FILES)
        yield server


@pytest.fixture
def fetch(hub, tmp_path):
    locations = Locations(Store(str(tmp_path / "store"), tmp_path / "cache"), tmp_path / "cache", [], [])
    return lambda **options: locations.fetch("team/model", tmp_path / "scratch", **options)


def push(hub, folder, files):
    write_files(folder, files)
    hub.folders["team/model"] = {"main": folder}
    return commit_of(folder)


def failing(part, status, headers=None):
    return lambda request: part in request.route and request.answer(status, headers=headers)


def fetch_with_an_outage(hub, fetch):
    """As a build does it: the config first."""
    hub.fault = failing("generation_config.json", 503)
    fetch(wanted=lambda _: ["config.json"], preview=True)
    with pytest.raises(Unavailable, match="HTTP 503"):
        fetch()
    hub.fault = failing("/", 503)


def test_a_partial_snapshot_never_passes_for_the_whole(hub, fetch, monkeypatch):
    fetch_with_an_outage(hub, fetch)
    assert not (hub.repo / "refs/main").exists()
    with pytest.raises(Unavailable):
        fetch()
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(Unavailable, match=r"lacks generation_config\.json"):
            fetch(revision=hub.commit)


def test_an_outage_falls_back_on_the_last_commit_that_was_fetched_in_full(hub, fetch, tmp_path):
    whole, lines = fetch(), []
    push(hub, tmp_path / "second", FILES | {"model.safetensors": b"newer"})
    fetch_with_an_outage(hub, fetch)
    assert fetch(log=lines.append) == whole
    assert hub.commit in lines[0] and list(whole.files) == list(FILES)


def test_a_commit_that_was_fetched_in_full_is_not_asked_for_again(hub, fetch):
    whole = fetch()
    hub.fault = failing("/", 404)
    assert (fetch(revision=hub.commit), list(whole.files)) == (whole, list(FILES))


def test_a_snapshot_that_was_fetched_for_its_tokenizer_is_no_model(hub, fetch):
    small = fetch(wanted=lambda _: ["config.json"])
    hub.fault = failing("/", 503)
    assert fetch(wanted=lambda _: ["config.json"]) == small
    with pytest.raises(Unavailable, match=r"lacks .*model\.safetensors"):
        fetch()


def test_another_programs_snapshot_needs_its_listing_or_the_operators_word(hub, fetch, monkeypatch):
    for name in FILES:
        huggingface_hub.hf_hub_download("team/model", name, revision=hub.commit)
    hub.fault = failing("/", 503)
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE=1"):
        fetch(revision=hub.commit)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert list(fetch(revision=hub.commit).files) == list(FILES)
    tree = {"format_version": 1, "files": {name: {"size": len(data), "blob_id": ""} for name, data in FILES.items()}}
    write_files(hub.repo / "trees", {f"{hub.commit}.json": json.dumps(tree).encode()})
    assert list(fetch(revision=hub.commit).files) == list(FILES)


@pytest.mark.parametrize("part", ["/api/", "/resolve/"])
def test_a_token_without_permission_is_told_so(hub, fetch, part):
    hub.fault = failing(part, 403, {"X-Error-Message": "Enable access to gated repositories"})
    with pytest.raises(PermissionDenied, match=r"HTTP 403 Enable access to gated repositories.*HF_TOKEN") as caught:
        fetch()
    assert caught.value.reason == "SOURCE_DENIED"


@pytest.mark.parametrize("part", ["/api/", "/resolve/"])
@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=299'}, {"Retry-After": "299"}, {}])
def test_a_rate_limit_is_waited_out(hub, fetch, part, headers):
    hub.fault = lambda request: sum(hub.waits) < 299 and failing(part, 429, headers)(request)
    lines = []
    assert list(fetch(log=lines.append).files) == list(FILES)
    assert hub.waits == [299] if headers else hub.waits[:3] == [1, 2, 4]
    assert len(lines) == len(hub.waits)


@pytest.mark.parametrize(("patient", "seconds"), [(True, 330), (False, 0)])
def test_a_rate_limit_that_does_not_end_is_named(hub, fetch, patient, seconds):
    hub.fault = failing("/", 429, {"Retry-After": "200"})
    with pytest.raises(Unavailable, match="rate limit"):
        fetch(patient=patient)
    assert sum(hub.waits) == seconds


@pytest.mark.skipif(huggingface_hub.__version__.startswith("0."), reason="older releases resume their partial files")
def test_a_killed_download_is_removed_and_a_live_one_is_not(hub, tmp_path):
    hub.fault = lambda request: request.command == "GET" and "/resolve/" in request.route and request.stall()
    program = f"import huggingface_hub as h; h.hf_hub_download('team/model', 'config.json', revision='{hub.commit}')"
    with subprocess.Popen([sys.executable, "-c", program]) as download:
        try:
            while not (partial := list(hub.repo.glob("blobs/*.incomplete"))):
                assert download.poll() is None
                time.sleep(0.02)
            remove_abandoned_downloads(["team/model"])
            assert partial[0].exists()
        finally:
            download.kill()
    remove_abandoned_downloads(["/a/path", "s3://a/prefix", "team/model"])
    assert not partial[0].exists()
