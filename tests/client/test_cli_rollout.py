"""The commands for canaries, history and labels, in this process."""

import json

import numpy as np
import pytest

from enginehouse.cli import command_parser


@pytest.fixture
def run(client, capsys):
    def run(command, *arguments):
        addresses = ["--builder", client.builder_address, "--runtime", client.runtime_address]
        parsed = command_parser(command).parse_args([*map(str, arguments), *addresses])
        assert not parsed.handler(parsed)
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_rollout_with_adapters(run, client, serve, tmp_path):
    first, second = (serve(config={"seed": seed}, max_virtual_tokens=8).artifact for seed in (0, 1))
    run("load", "rolled", first.reference, "--labels", "team=cli")
    for value in (1, 2):
        np.save(tmp_path / "table.npy", np.full((2, 64), value, np.float32))
        run("prompt-table", "put", "rolled", "t", tmp_path / "table.npy", "--labels", "a=b")
    assert "version 3" in run("prompt-table", "rollback", "rolled", "t")
    assert len(json.loads(run("prompt-table", "history", "rolled", "t", "--json"))) == 3
    assert json.loads(run("prompt-table", "list", "rolled", "--labels", "a=c", "--json")) == []

    def answered_by():
        return [
            client.generate("rolled", [5], max_tokens=1, prompt_table=name).summary.artifact for name in (None, "t")
        ]

    assert "to 100% of" in run("load", "rolled", second.reference, "--traffic", 1, "--adapters", "drop")
    assert answered_by() == [second.digest, first.digest]
    run("load", "rolled", "--traffic", 1, "--adapters", "keep")
    assert answered_by() == [second.digest, second.digest]
    run("rollout", "promote", "rolled")
    assert answered_by() == [second.digest, second.digest]
    assert "converged on 1" in run("rollout", "status", "rolled")
    assert [line.split()[0] for line in run("rollout", "history", "rolled").splitlines()] == ["VERSION", "2", "1"]
    run("rollback", "rolled", "--version", 1)
    assert answered_by() == [first.digest, first.digest]

    assert json.loads(run("update", "rolled", "--labels", "x=y", "--json"))["labels"] == {"team": "cli", "x": "y"}
    assert [model["name"] for model in json.loads(run("models", "--labels", "team=cli", "--json"))] == ["rolled"]
    assert run("artifacts", "label", first.name, "by=cli") == "by=cli\n"
    assert [each["name"] for each in json.loads(run("artifacts", "--labels", "by=cli", "--json"))] == [first.name]
    assert json.loads(run("builds", "--labels", "by=cli", "--json")) == []
    client.unload("rolled", adapters="drop")
