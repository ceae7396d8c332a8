"""Reads a page of the manual as a user does: runs its code blocks, in order, in the current folder."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from enginehouse.cli import COMMANDS, command_parser

ROOT = Path(__file__).parents[2]

# A command or a Python block that holds one of these is not run. The flags of such a command are still checked.
LEFT_OUT = {
    "installs or tests the project": ("pip install", "git clone", "make ", "-m venv", "activate", "pytest", ".ci/run"),
    "needs a GPU or a large model": ("llama-3.1-8b", "flan-t5-large", "meta-llama/", "-m benchmarks", "torchrun"),
    "needs a fleet or a cluster": ("postgresql://", "docker ", "kubectl ", "helm ", "smg "),
    "serves until it is stopped": ("enginehouse builder", "enginehouse worker", "enginehouse runtime"),
    "is part of a larger program": ("def arcee", "def no_digits", "AutoProcessor"),
}


def blocks(page):
    """Each block that holds code, as its language and text."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in ("sh", "console", "python", "pycon")]


def is_left_out(code):
    return any(mark in code for marks in LEFT_OUT.values() for mark in marks)


class Reader:
    """`start_services` stands for `enginehouse up`; `addresses` maps the manual's to those of the test."""

    def __init__(self, start_services, addresses=(), **names):
        self._start_services = start_services
        self._addresses = dict(addresses)
        self._names = names

    def read(self, language, code):
        for written, real in self._addresses.items():
            code = code.replace(written, real)
        getattr(self, f"_{language}")(code.replace("\\\n", ""))

    def _python(self, code):
        if not is_left_out(code):
            exec(code, self._names)

    def _pycon(self, code):
        session = doctest.DocTestParser().get_doctest(code, self._names, "the page", None, 0)
        assert not doctest.DocTestRunner(verbose=False).run(session).failed

    def _sh(self, code):
        for command in code.splitlines():
            self._command(command, "...")

    def _console(self, code):
        """Each `$ command` is followed by what it prints, where `...` is any text."""
        for entry in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
            self._command(*entry.split("\n", 1))

    def _command(self, command, shown):
        words = shlex.split(command, comments=True)
        if words[:1] == ["enginehouse"] and words[1] in COMMANDS and (is_left_out(command) or words[1] == "up"):
            command_parser(words[1]).parse_args([word for word in words[2:] if word != "&"])
        if words[:2] == ["enginehouse", "up"]:
            self._start_services(*words[2:])
        elif not is_left_out(command):
            environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            ended = subprocess.run(["bash", "-c", command], env=environment, **pipes)
            printed = ended.stdout.decode().strip()
            assert ended.returncode == ("error:" in shown), f"{command}\n{printed}"
            pattern = ".*".join(map(re.escape, re.split(r"\n?\.\.\.\n?", shown.strip())))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"{command}\n{printed}"
