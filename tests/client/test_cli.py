"""The command line, as real processes."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from enginehouse.cli import COMMANDS, PROGRAMS, command_parser, flags
from enginehouse.encoding import encode_request

DOCS = Path(__file__).parents[2] / "docs"
GREEDY = ["--max-tokens", 8, "--temperature", 0, "--ignore-eos"]
GREEDY_OPTIONS = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def imported_by(*arguments):
    ended = subprocess.run([sys.executable, "-X", "importtime", "-m", "enginehouse", *arguments], capture_output=True)
    assert ended.returncode == 0
    return {line.rpartition("|")[2].strip() for line in ended.stderr.decode().splitlines()}


def test_help_is_quick_because_it_imports_nothing_heavy():
    assert not imported_by("--help") & {"grpc", "google.protobuf", "asyncio", "numpy", "rich"}
    assert not imported_by("run", "--help") & {"numpy", "rich", "torch", "service_core"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    assert command_parser(name).format_help().startswith(f"usage: enginehouse {name}")


def test_the_manual_is_current():
    assert runpy.run_path(DOCS / "write_api.py")["page"]() == (DOCS / "api.md").read_text(), "Run `make api-docs`."
    manual = (DOCS / "cli.md").read_text()
    assert [name for name in (*COMMANDS, *PROGRAMS) if f"`{name}" not in manual] == []


def test_flags_make_the_same_request_as_keywords():
    words = "m --stop a,b --stop c --end-ids 1,2 --stop-sequences 3,4 --logit-bias 5=-2 --no-skip-special-tokens hi"
    arguments = command_parser("generate").parse_args([*words.split(), "--top-p", "0.5", "--json-schema", "{}"])
    assert encode_request("m", arguments.prompt, **flags.GENERATION.read(arguments)) == encode_request(
        "m", "hi", stop=["a,b", "c"], end_ids=[1, 2], stop_sequences=[[3, 4]], logit_bias={5: -2},
        skip_special_tokens=False, top_p=0.5, json_schema={},
    )  # fmt: skip


@pytest.mark.parametrize("words", ["--state failed --json", "--state failed --json list", "list --state failed --json"])
def test_a_listings_flags_count_on_either_side_of_its_name(words):
    arguments = command_parser("builds").parse_args(words.split())
    assert (arguments.state, arguments.limit, arguments.json) == ("failed", 50, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_commands_that_read_their_own_arguments_start(lone_cli, name):
    assert lone_cli(name, "--help").stdout.startswith(f"usage: enginehouse {name}")


def test_a_flag_has_its_fields_comment():
    assert "--tp N Tensor parallel size." in " ".join(command_parser("build").format_help().split())


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["biuld"], 2, "Did you mean `build`?"),
        (["generate", "m", "x", "--max-token", "3"], 2, "Did you mean `--max-tokens`?"),
        (["generate", "m", "x", "--logprobs", "0"], 1, "Add --json"),
        (["export", "-nc", "a.nemo", "-mr", "out", "-ng", "3", "-tps", "2"], 1, "need 2"),
        (["generate", "m", "why", "not"], 2, "in quotes"),
        (["generate", "m", "x", "--logit-bias", "5:1"], 2, "such as 42=-1.5"),
        (["bench", "m", "--warmup=-1"], 1, "warm-up"),
        (["models"], 1, "Cannot reach the runtime"),
        (["bench", "m", "--tp", "2"], 1, "`tp` cannot change a served model"),
    ],
)
def test_a_mistake_gets_one_message(lone_cli, arguments, status, complaint):
    ended = lone_cli(*arguments, status=status)
    assert complaint in ended.stderr
    assert (ended.stdout, len(ended.stderr.splitlines()) <= 2) == ("", True)


@pytest.mark.slow
def test_a_model_from_build_to_clean_up(cli, client, source, tmp_path):
    build = ["build", source("llama"), "--dtype", "float32", "--no-verify", "--name"]
    first = cli(*build, "story:v1", "--max-virtual-tokens", 4).stdout.strip()
    second = cli.json(*build, "story", "--max-virtual-tokens", 8)
    assert (first, second["artifact"]["limits"]["max_virtual_tokens"]) == (client.get_artifact("story:v1").reference, 8)
    assert re.search(rf"{second['id']} +succeeded +story:latest", cli("builds").stdout)
    assert re.search(r"story +v1 +sha256:", cli("artifacts", "--name", "story").stdout)

    assert cli.json("load", "story", first[:-52], "--max-batch-size", 2)["options"] == {"max_batch_size": 2}
    np.save(tmp_path / "table.npy", np.ones((3, 64), np.float32))
    cli("prompt-table", "put", "story", "ones", tmp_path / "table.npy")
    assert re.search(r"ones +1 .* 3\n", cli("prompt-table", "list", "story").stdout)
    assert "enginehouse prompt-table" in cli("lora", "delete", "story", "ones", status=1).stderr
    expected = client.generate("story", "Hello", prompt_table="ones", **GREEDY_OPTIONS).text
    assert cli("generate", "story", "--prompt-table", "ones", *GREEDY, input="Hello\n").stdout == expected + "\n"

    assert "dropped" not in cli("load", "story", first).stderr
    assert "This load dropped max_batch_size=2:" in cli("load", "story", "story:latest", "--attention-window", 4).stderr
    assert cli.json("rollback", "story")["artifact"] == first
    assert f"artifact: {first}\n" in cli("models", "story").stdout
    cli("artifacts", "pull", "story", tmp_path / "out")
    assert (tmp_path / "out/checkpoint/rank0.safetensors").is_file()
    assert "kept its 1 adapter" in cli("unload", "story").stdout
    assert re.search("story +unloaded", cli("models", "--include-unloaded").stdout)
    assert cli.json("unload", "story", "--adapters", "drop") == {"kept_adapters": 0}
    assert cli.json("artifacts", "delete", "story:v1") == {"tags": ["story:v1"]}
    assert cli.json("generate", "story", "x", status=1)["error"]["code"] == "NOT_FOUND"
    failure = cli.json("artifacts", "pull", "story", tmp_path / "table.npy", status=1)["error"]
    assert failure["reason"] == "LOCAL_FILE_ERROR"


def test_chat_remembers_the_conversation(cli, client, serve):
    name = serve().name
    lines = cli("chat", name, "--json", "--system", "Be brief.", *GREEDY, input="Hi\nMore\n/clear\nHi\n").stdout
    first, second, third = (json.loads(line)["text"] for line in lines.splitlines())
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", first), ("user", "More")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert (second, third) == (client.generate(name, messages=messages, **GREEDY_OPTIONS).text, first)


def test_bench_counts_every_token_of_every_case(cli, serve):
    reports = cli.json("bench", serve().name, "--concurrency", "1,3", "--input-len", 40, "--output-len", 5)
    assert [(report["output_tokens"], report["cached_tokens"]) for report in reports] == [(20, 0), (60, 0)]
    for report in reports:
        assert report["output_tokens_per_second"] == pytest.approx(report["output_tokens"] / report["seconds"])
        assert 0 < report["first_token_ms"]["p50"] <= report["first_token_ms"]["p99"] < 1000 * report["seconds"]
        assert report["output_characters"] > 0
