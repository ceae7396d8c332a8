"""Run a file of prompts. Results are appended in order, so the output is its own checkpoint."""

import fcntl
import json
import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import grpc

from enginehouse.cli.bulk_files import HEADING, Completer, Task, foreign_output, parse_task, read_lines, read_records
from enginehouse.cli.bulk_openai import batch_answer, batch_failure
from enginehouse.cli.bulk_versions import Versions
from enginehouse.cli.output import note, plain
from enginehouse.cli.progress import Stages
from enginehouse.client import Client
from enginehouse.errors import Error, invalid
from enginehouse.results import Result

# These say nothing about the line, so they stop the job in place of filling its output.
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
# While a slow request holds up the output, this many times the concurrency may finish behind it.
_LOOKAHEAD = 16


@dataclass
class Totals:
    done: int = 0
    kept: int = 0
    failed: int = 0


class BulkJob:
    def __init__(
        self,
        client: Client,
        model: str,
        complete: Completer,
        concurrency: int,
        columns: Collection[str] = (),
        aliases: Collection[str] = (),
    ) -> None:
        self._columns = columns
        self._aliases = aliases
        self._client = client
        self._model = model
        self._complete = complete
        self._concurrency = concurrency
        self._warned: set[str] = set()
        self._totals = Totals()
        self._stages = Stages()
        self._versions = Versions()
        self._lines: list[tuple[int, str]] = []

    def run(self, source: Path, output: Path) -> Totals:
        """Keep the output's good records, try its failed ones again, and add the missing ones."""
        self._lines = read_lines(source)
        if output.exists() and (not output.is_file() or output.samefile(source)):
            raise invalid("INVALID_OPTION", "--output must be an ordinary file, and not the input.")
        with _claim(output) as stream, self._stages:
            count, size, any_failed = self._check_earlier(output)
            stream.truncate(size)
            if not any_failed:
                self._totals.kept = count
                self._write(stream, map(self._task, range(count, len(self._lines))))
                return self._totals
            # The draft takes the place of a link's target, with its permissions.
            output = output.resolve()
            draft = output.with_name(f".{output.name}.retry")
            with _claim(draft) as fresh:
                try:
                    fresh.truncate(0)
                    shutil.copymode(output, draft)
                    earlier = enumerate(read_records(output))
                    self._write(fresh, (self._task(i) if record.get("error") else raw for i, (raw, record) in earlier))
                    draft.replace(output)
                finally:
                    draft.unlink(missing_ok=True)
                self._write(fresh, map(self._task, range(count, len(self._lines))))
        return self._totals

    def _task(self, index: int) -> Task:
        return parse_task(*self._lines[index], self._model, self._complete, self._columns, self._aliases)

    def _check_earlier(self, output: Path) -> tuple[int, int, bool]:
        """The number and size of the records so far, and whether any is a failure."""
        count, size, any_failed = 0, 0, False
        for raw, record in read_records(output):
            if count == len(self._lines):
                raise foreign_output(output, "it has more results than the input has prompts")
            task = self._task(count)
            heading = {name: record[name] for name in HEADING if name in record}
            if record.get("error"):
                any_failed = True
            elif heading != plain(task.heading()):
                raise foreign_output(
                    output, f"the prompt, model, options or columns of input line {task.line} have changed"
                )
            elif not isinstance(task.request, Error):
                self._versions.add(task.request, record.get("summary", {}))
            count, size = count + 1, size + len(raw)
        self._versions.check_served(self._client)
        return count, size, any_failed

    def _write(self, stream: BinaryIO, work: Iterable[Task | bytes]) -> None:
        for entry, outcome in self._in_order(iter(work)):
            if isinstance(entry, bytes):
                self._totals.kept += 1
                stream.write(entry)
            else:
                stream.write(json.dumps(plain(entry.heading() | self._outcome(entry, outcome))).encode() + b"\n")
            stream.flush()
            self._stages.show("generate", sum(vars(self._totals).values()), len(self._lines), "prompts")

    def _outcome(self, task: Task, result: Result | None) -> dict[str, Any]:
        error = task.request if result is None else result.summary.error
        if result is None or error:
            self._totals.failed += 1
            note(f"error: line {task.line}: {error}")
            assert isinstance(error, Error)
            return {"error": error} if task.url is None else batch_failure(error)
        assert not isinstance(task.request, Error)
        self._versions.add(task.request, vars(result.summary))
        self._totals.done += 1
        for warning in set(result.summary.warnings) - self._warned:
            self._warned.add(warning)
            note(f"warning: line {task.line}: {warning}")
        if task.url:
            return batch_answer(task.url, task.heading()["key"] + f"-{task.line}", task.request.model, result)
        fields = {name: value for name, value in plain(result).items() if value not in (None, [], "")}
        unwanted = ("request_id", "sequences") if len(result.sequences) == 1 else ("request_id",)
        return {"text": "", "token_ids": []} | {name: fields[name] for name in fields if name not in unwanted}

    def _in_order(self, work: Iterator[Task | bytes]) -> Iterator[tuple[Task | bytes, Result | None]]:
        line: deque[tuple[Task | bytes, int | None]] = deque()
        finished: dict[int | None, Result] = {}
        self._stages.show("generate", sum(vars(self._totals).values()), len(self._lines), "prompts")
        with self._client.session() as session:
            while True:
                while len(session) < self._concurrency and len(line) < _LOOKAHEAD * self._concurrency:
                    if (entry := next(work, None)) is None:
                        break
                    if isinstance(entry, bytes) or isinstance(entry.request, Error):
                        line.append((entry, None))
                    else:
                        line.append((entry, session.submit_message(entry.request, whole=True)))
                if not line:
                    return
                if line[0][1] is not None:
                    result = _unless_passing(next(session.results()))
                    finished[result.request_id] = result
                while line and (line[0][1] is None or line[0][1] in finished):
                    entry, request_id = line.popleft()
                    yield entry, finished.pop(request_id, None)


def _unless_passing(result: Result) -> Result:
    error = result.summary.error
    if error and error.code in _PASSING:
        raise Error(error.code, error.reason, f"{error} Run the command again to resume.")
    return result


def _claim(path: Path) -> BinaryIO:
    stream = path.open("ab")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        stream.close()
        raise Error(grpc.StatusCode.ABORTED, "OUTPUT_IN_USE", f"Another job is writing {path}.") from None
    return stream
