"""The command line on a pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess

import psutil

from tests.support.services import wait_until


class Terminal:
    def __init__(self, cli, *arguments):
        self.keyboard, line = pty.openpty()
        self.screen = b""
        # `setsid -c` makes it the controlling terminal, so that typing Ctrl-C sends the signal.
        command = ["setsid", "-cw", *cli.command(*arguments)]
        environment = cli.environment | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, env=environment, stdin=line, stdout=line, stderr=line)
        os.close(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)

    def read_until(self, text):
        start = len(self.screen)
        while text.encode() not in self.screen[start:]:
            assert select.select([self.keyboard], [], [], 300)[0], self.screen
            self.screen += os.read(self.keyboard, 1 << 16)
        return self.screen[start:].decode(errors="replace")

    def read_prompt(self):
        """Waits until keys are awaited too: Python's readline misses a Ctrl-C between its prompt and its wait."""
        shown = self.read_until(">>> ")
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        return shown

    def read_to_end(self):
        """Returns the exit status."""
        with contextlib.suppress(OSError):  # A terminal that nothing holds open fails to be read.
            self.read_until("\0")
        return self.process.wait(120)

    def type(self, keys):
        os.write(self.keyboard, keys.encode())
