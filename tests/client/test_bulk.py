"""`generate --input --output`."""

import json
import re
import signal

import pytest

import enginehouse
from enginehouse.cli import command_parser
from enginehouse.cli.bulk import BulkJob
from enginehouse.cli.bulk_files import parse_task, read_lines
from enginehouse.cli.generating import Conversation
from tests.client.terminal import Terminal
from tests.support.services import wait_until

OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"


@pytest.fixture
def run(client, serve, files):
    def run(*lines, **options):
        files[0].write_text("".join(f"{line}\n" for line in lines))
        return BulkJob(client, serve().name, lambda own: OPTIONS | options | own, concurrency=2).run(*files)

    return run


def test_results_keep_their_order_and_a_bad_line_is_reported_by_number(cli, client, serve, files):
    name = serve().name
    lines = [
        '{"prompt": "slow", "max_tokens": 60, "id": "a"}',
        '"quick"',
        "",
        "{oops",
        '{"promt": "x"}',
        '{"prompt": []}',
    ]
    files[0].write_text("\n".join([*lines, '{"prompt": [7, 8]}']))
    flags = ["--max-tokens", 6, "--temperature", 0, "--ignore-eos", "--input", files[0], "--output", files[1]]
    ended = cli("generate", name, *flags, status=1)
    assert [line.split(":")[1] for line in ended.stderr.splitlines() if "error" in line] == [
        " line 4",
        " line 5",
        " line 6",
    ]
    assert "Did you mean `prompt`?" in ended.stderr
    assert ended.stdout.startswith("3 done, 0 kept from before, 3 failed")
    found = records(files[1])
    assert ([record["line"] for record in found], found[0]["id"]) == ([1, 2, 4, 5, 6, 7], "a")
    expected = client.generate_many(name, [{"prompt": "slow", "max_tokens": 60}, "quick", [7, 8]], **OPTIONS)
    assert [record["text"] for record in found if "error" not in record] == [result.text for result in expected]


def test_a_killed_job_resumes_without_repeating_or_losing_a_line(cli, serve, files):
    files[0].write_text("".join(f'{{"prompt": "number {n}", "id": {n}}}\n' for n in range(40)))
    command = ["generate", serve().name, "--input", files[0], "--output", files[1], "--max-tokens", 30, "--ignore-eos"]
    with cli.start(*command, "--concurrency", 1) as process:
        wait_until(lambda: files[1].exists() and files[1].read_bytes().count(b"\n") >= 2, interval=0.005)
        process.send_signal(signal.SIGKILL)
    before = files[1].read_bytes()
    files[1].write_bytes(before + b'{"line": 9, "id"')  # as a full disk would leave it
    kept = before.count(b"\n")
    assert cli.json(*command) == {"done": 40 - kept, "kept": kept, "failed": 0}
    assert files[1].read_bytes().startswith(before)
    assert [record["id"] for record in records(files[1])] == list(range(40))


def final_lines(terminal):
    """What stays on the screen: a bar is redrawn by going back to the start of its line."""
    screen = terminal.screen.decode()
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l"), "the cursor is left hidden"
    return [line.rpartition("\r")[2] for line in re.sub(r"\x1b\[[\d;?]*\w", "", screen).split("\r\n")]


def test_on_a_terminal_a_bar_counts_the_lines_of_an_interrupted_job_and_of_its_resumption(cli, serve, files):
    command = ["generate", serve().name, "--input", files[0], "--output", files[1], "--max-tokens", 2]
    files[0].write_text('"a"\n' * 20_000)
    with Terminal(cli, *command, "--concurrency", 1) as terminal:
        wait_until(lambda: files[1].exists() and files[1].read_bytes().count(b"\n") >= 2)
        terminal.type("\x03")
        assert terminal.read_to_end() == 130
    kept = len(records(files[1]))
    shown = re.fullmatch(r"[^✓] generate [━╸╺]+ [\d:]+ (\d+) of 20000 prompts", final_lines(terminal)[0])
    # Ctrl-C can come between the writing of a line and its counting.
    assert int(shown[1]) in (kept - 1, kept)

    files[0].write_text('"a"\n' * kept + '{"[/b]": 1}\n"b"\n')
    with Terminal(cli, *command) as terminal:
        assert terminal.read_to_end() == 1
    error, *_, bar, totals, _ = final_lines(terminal)
    assert re.match(rf"error: line {kept + 1}: .*\[/b]", error)
    assert re.fullmatch(rf"✓ generate ━+ [\d:]+ {kept + 2} prompts", bar)
    assert totals.startswith(f"1 done, {kept} kept from before, 1 failed")


def test_a_mended_line_takes_its_place_and_the_rest_are_kept(run, files):
    assert run('"a"', "oops", '"c"').failed == 1
    before = records(files[1])
    assert vars(run('"a"', '"b"', '"c"', '"d"')) == {"done": 2, "kept": 2, "failed": 0}
    after = records(files[1])
    assert ([record["line"] for record in after], after[0], after[2]) == ([1, 2, 3, 4], before[0], before[2])


def test_a_retry_keeps_the_outputs_link_and_permissions(run, files, tmp_path):
    (target := tmp_path / "private.jsonl").touch(0o600)
    files[1].symlink_to(target)
    run('"a"', "oops")
    run('"a"', '"b"', '"c"')
    assert (files[1].is_symlink(), target.stat().st_mode & 0o777, len(records(target))) == (True, 0o600, 3)


def test_a_system_message_reaches_every_line_that_has_none():
    complete = Conversation(command_parser("generate").parse_args(["m", "--system", "S"]), as_chat=False).request
    turns = [("system", "S"), ("system", "T"), ("user", "U")]
    system, own, user = ({"role": role, "content": content} for role, content in turns)
    assert complete({"prompt": "U"}) == complete({"messages": [user]}) == {"messages": [system, user]}
    assert complete({"messages": [own, user]}) == {"messages": [own, user]}
    with pytest.raises(enginehouse.Error, match="as text"):
        complete({"prompt": [7, 8]})


def test_the_output_of_another_job_is_never_changed(run, files):
    run('"a"', '"b"')
    before = files[1].read_bytes()
    for lines, options in [(['"a"', '"B"'], {}), (['"a"'], {}), (['"a"', '"b"'], {"max_tokens": 7})]:
        with pytest.raises(enginehouse.Error, match="Cannot resume"):
            run(*lines, **options)
    assert files[1].read_bytes() == before
    files[1].write_text("my notes")
    with pytest.raises(enginehouse.Error, match="not a result"):
        run('"a"')
    assert files[1].read_text() == "my notes"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_files_are_read_however_they_were_saved(files, encoding, newline):
    files[0].write_bytes(newline.join(['"café\u2028"', " ", '{"prompt": "b"} ']).encode(encoding))
    assert read_lines(files[0]) == [(1, '"café\u2028"'), (3, '{"prompt": "b"}')]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('"café"'.encode("latin-1"), "not valid UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', "`prompt` twice"),
        (b"7", "must be a string"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b'{"prompt": 7}', "cannot be 7"),
        (b'{"prompt": {"a": 1}}', "cannot be"),
        (b'{"prompt": "\\ud800"}', "cannot be"),
        (b'{"prompt": "a", "messages": []}', "exactly one"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(files, line, complaint):
    files[0].write_bytes(line)
    assert complaint in str(parse_task(*read_lines(files[0])[0], "m", dict).request)
