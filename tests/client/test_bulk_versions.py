"""Which weights answer the lines of a bulk job."""

import json

import numpy as np
import pytest

import enginehouse
from enginehouse.cli import command_parser
from enginehouse.cli.bulk import BulkJob
from enginehouse.cli.generating import Conversation


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run(client, output, tmp_path):
    def run(model, lines, *flags, on_line=lambda own: None):
        arguments = command_parser("generate").parse_args([model, "--max-tokens=2", *flags])

        def complete(own):
            on_line(own)
            return Conversation(arguments, as_chat=False).request(own)

        (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return BulkJob(client, model, complete, concurrency=1).run(tmp_path / "prompts.jsonl", output)

    return run


def summaries(output):
    return [json.loads(line)["summary"] for line in output.read_bytes().splitlines()]


def test_a_replaced_adapter_stops_the_job_until_it_is_put_back(client, adapted, run, output):
    (model, table), flag = adapted, "--prompt-table=bulk"
    first = client.put_prompt_table(model, "bulk", table)

    def replace(own):
        if own["prompt"] == "b":
            client.put_prompt_table(model, "bulk", np.ones_like(table))

    try:
        with pytest.raises(enginehouse.Error, match=f"adapter 'bulk' .* Put {first.digest} again"):
            run(model, "abc", flag, on_line=replace)
        before = output.read_bytes()
        for lines in ("a", "abc"):
            with pytest.raises(enginehouse.Error, match="adapter 'bulk'"):
                run(model, lines, flag)
        assert output.read_bytes() == before
        client.put_prompt_table(model, "bulk", first.digest)
        assert vars(run(model, "abc", flag)) == {"done": 2, "kept": 1, "failed": 0}
        assert [summary["prompt_table"] for summary in summaries(output)] == [first.digest] * 3
    finally:
        client.delete_adapter(model, "bulk")


def test_a_job_does_not_resume_on_another_artifact(client, serve, run, output):
    first, second = serve().artifact, serve("t5").artifact
    client.load("bulk-swapped", first)
    try:
        run("bulk-swapped", "a")
        client.load("bulk-swapped", second)
        with pytest.raises(enginehouse.Error, match=f"{first.digest[:19]}, and the model .* {second.digest[:19]}"):
            run("bulk-swapped", "ab")
        assert [summary["artifact"] for summary in summaries(output)] == [first.digest]
    finally:
        client.unload("bulk-swapped")


@pytest.mark.slow
def test_updated_weights_stop_the_job_until_they_are_taken_back(client, serve, run, output):
    model, artifact = "bulk-updated", serve().artifact

    def update(version):
        norm = np.full(64, 2, np.float32)
        client.update_weights(model, {"model.norm.weight": norm}, version=version)

    client.load(model, artifact)
    try:
        with pytest.raises(enginehouse.Error, match=r"from the artifact's weights, .* now has the update 'one'. Load"):
            run(model, "abc", on_line=lambda own: own["prompt"] == "b" and update("one"))
        with pytest.raises(enginehouse.Error, match="now has the update 'one'"):
            run(model, "a")
        client.load(model, artifact)
        assert vars(run(model, "abc")) == {"done": 2, "kept": 1, "failed": 0}

        output.unlink()
        update("one")
        run(model, "a")
        update("two")
        with pytest.raises(enginehouse.Error, match=r"from the update 'one', .* now has the update 'two'. Send"):
            run(model, "ab")
        update("one")
        run(model, "ab")
        assert [summary["weights_version"] for summary in summaries(output)] == ["one"] * 2
    finally:
        client.unload(model)


def test_null_turns_a_flags_adapter_off_and_leaves_its_other_options(client, adapted, run, output):
    model, _ = adapted
    pinned = f"7@{client.get_adapter(model, '7').digest}"
    owns = ({"max_tokens": None}, {"lora": None}, {"lora": ""}, {"prompt_table": None}, {"lora": pinned})
    command = model, [{"prompt": "a", **own} for own in owns], "--lora=7", "--prompt-table=task", "--ignore-eos"
    run(*command)
    used = [(bool(each["lora"]), bool(each["prompt_table"]), each["output_tokens"]) for each in summaries(output)]
    assert used == [(True, True, 2), (False, True, 2), (False, True, 2), (True, False, 2), (True, True, 2)]
    assert run(*command).kept == 5
