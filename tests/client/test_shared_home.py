"""Private services on a home that others use."""

import json
from contextlib import ExitStack

import pytest

import enginehouse
from enginehouse.cli.servers import private_tag
from enginehouse.nemo import TensorRTLLM
from enginehouse.shared_queue import join_queue


def test_only_builders_that_may_read_the_same_sources_share_a_queue(tmp_path):
    own = {"home": tmp_path, "allowed_roots": "/a,/b"}
    with join_queue(own, {}), join_queue({"home": tmp_path}, {"ENGINEHOUSE_ALLOWED_ROOTS": "/b/, /a"}):
        for other in ({"allowed_roots": ["/a"]}, {"allowed_buckets": "s3://team"}):
            with pytest.raises(enginehouse.Error, match="may read /a, /b already run"), join_queue(own | other, {}):
                pass
        with join_queue({"home": tmp_path, "queue": "sqlite:///elsewhere"}, {}) as locks:
            assert locks == []
    with join_queue({"home": tmp_path}, {}) as locks:
        assert len(locks) == 1


def test_up_and_local_are_refused_beside_services_that_may_read_other_folders(cli, client):
    failure = cli.json("up", "--builder", "127.0.0.1:0", "--runtime", "127.0.0.1:0", status=1)["error"]
    assert (failure["reason"], str(client.home) in failure["message"]) == ("HOME_IN_USE", True)
    with pytest.raises(enginehouse.Error, match="use another home"):
        enginehouse.local(client.home, allowed_roots=[])


@pytest.mark.slow
def test_private_builds_work_beside_up_and_stay_out_of_its_queue(lone_cli, source, tmp_path):
    home, scratch = tmp_path / "exported/enginehouse", tmp_path / "tmp"
    scratch.mkdir()
    lone_cli.environment |= {"ENGINEHOUSE_HOME": str(home), "TMPDIR": str(scratch)}
    with ExitStack() as stack:
        up = stack.enter_context(lone_cli.start("up", "--builder=127.0.0.1:0", "--runtime=127.0.0.1:0", "--json"))
        stack.callback(up.terminate)
        client = stack.enter_context(enginehouse.Client(**json.loads(up.stdout.readline())))
        assert lone_cli("run", source("llama"), "Hi", "--no-verify", "--choices", "Yes").stdout == "Yes\n"
        assert list(scratch.glob("enginehouse-queue-*")) == []
        exporter = TensorRTLLM(home.parent, load_model=False)
        stack.callback(exporter.unload_engine)
        exporter.export_hf_model(str(source("llama")))
        assert (len(client.list_artifacts()), client.list_builds()) == (2, [])
        with pytest.raises(enginehouse.Error, match="may read no folders already run"):
            enginehouse.local(home)


def test_a_private_build_is_tagged_run_whatever_its_source(tmp_path, monkeypatch):
    (tmp_path / "Prod").mkdir()
    monkeypatch.chdir(tmp_path / "Prod")
    sources = (".", "../Prod/", "team/Prod", "s3://team/prod.nemo", "random:prod")
    assert {private_tag(source) for source in sources} == {"prod:run"}


@pytest.mark.slow
def test_run_and_bench_move_no_tag_but_their_own_unless_told_to(cli, client, source, tmp_path):
    (tmp_path / "prod").symlink_to(source("llama"))
    kept = client.build(tmp_path / "prod", dtype="float32", verify=False).wait()
    flags = ["--dtype", "bfloat16", "--no-verify"]
    cli("run", tmp_path / "prod", "Hi", "--max-tokens", 1, *flags)
    cli("bench", "--source", tmp_path / "prod", "--output-len", 2, *flags)
    assert client.get_artifact("prod").digest == kept.digest != client.get_artifact("prod:run").digest
    cli("run", tmp_path / "prod", "Hi", "--max-tokens", 1, "--name", "prod", *flags)
    assert sorted(client.get_artifact("prod").tags) == ["latest", "run"]
