"""Commands that start services: what a terminal shows, and that nothing outlives them."""

import json
import signal
from pathlib import Path

import pytest

import enginehouse
from tests.client.terminal import Terminal
from tests.support.services import wait_until

pytestmark = pytest.mark.slow


def processes_of(cli):
    """Every process that inherited this command's environment."""
    marker, found = f"ENGINEHOUSE_HOME={cli.environment['ENGINEHOUSE_HOME']}\0".encode(), []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            found += [entry.name] if marker in (entry / "environ").read_bytes() else []
        except OSError:
            continue
    return found


def test_run_on_a_terminal_shows_bars_converses_and_leaves_nothing_after_ctrl_c(lone_cli, client, serve):
    served = serve()
    messages = [{"role": "user", "content": "Hi"}]
    options = {"max_tokens": 8, "temperature": 0, "regex": "[a-z]{6}"}
    expected = client.generate(served.name, messages=messages, **options).text
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with Terminal(lone_cli, "run", served.folder, "--dtype", "float32", *flags) as terminal:
        opening = terminal.read_prompt()
        assert all(word in opening for word in ("━", "convert", "verify", "verified at"))
        terminal.type("Hi\n")
        assert expected in terminal.read_prompt()
        assert len(processes_of(lone_cli)) > 3
        terminal.type("\x03")
        assert terminal.read_to_end() == 130
    wait_until(lambda: not processes_of(lone_cli))
    assert b"Traceback" not in terminal.screen
    assert b"Warning" not in terminal.screen


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_run_during_its_build_leaves_no_process(lone_cli, source, ending):
    with lone_cli.start("run", source("llama"), "Hi") as process:
        assert any(line.startswith(("fetch", "convert")) for line in process.stderr)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    wait_until(lambda: not processes_of(lone_cli))


def test_bench_can_serve_random_weights(lone_cli):
    (report,) = lone_cli.json("bench", "--shape", "tiny-t5", "--max-batch-size", 2, "--output-len", 4, "--top-p", 0.9)
    assert report["output_tokens"] == 16
    wait_until(lambda: not processes_of(lone_cli))


def test_up_serves_until_it_is_told_to_stop(lone_cli):
    with lone_cli.start("up", "--builder", "127.0.0.1:0", "--runtime", "127.0.0.1:0", "--json") as process:
        try:
            with enginehouse.Client(**json.loads(process.stdout.readline())) as client:
                assert (client.list_builds(), client.list_models()) == ([], [])
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=120)[1]
    wait_until(lambda: not processes_of(lone_cli))


def test_up_names_a_port_in_use(lone_cli, client):
    ended = lone_cli("up", "--builder", client.builder_address, "--runtime", "127.0.0.1:0", status=1)
    assert f"Cannot listen on {client.builder_address}" in ended.stderr
    wait_until(lambda: not processes_of(lone_cli))
