"""Progress on standard error: bars on a terminal, and otherwise a line for each stage."""

import sys
from typing import Any

from enginehouse.cli.output import note, size
from enginehouse.files import Progress
from enginehouse.values import BuildEvent


class Stages:
    """Starting a stage finishes the one before it."""

    def __init__(self) -> None:
        self._stage = ""
        self._task: Any = None
        self._outcome = ""
        self._bars = _bars() if sys.stderr.isatty() else None

    def __enter__(self) -> "Stages":
        if self._bars:
            self._bars.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bars:
            if failure is None:
                self._finish()
            self._bars.stop()

    def show(self, stage: str, done: int = 0, total: int = 0, unit: str = "", message: str = "") -> None:
        if stage != self._stage:
            self._finish()
            self._stage, self._outcome = stage, ""
            if self._bars:
                self._task = self._bars.add_task(stage, total=None, detail="")
            elif not message:
                note(f"{stage}...")
        if not self._bars:
            if message:
                note(f"{stage}: {message}")
        elif total:
            detail = f"{size(done)} of {size(total)}" if unit == "bytes" else f"{done} of {total} {unit}"
            self._outcome = size(total) if unit == "bytes" else f"{total} {unit}"
            # The bar's clock stops when it is full, and a stage can go on after its count is.
            self._bars.update(self._task, completed=min(done, total * 0.999), total=total, detail=detail)
        elif message:
            self._outcome = message.splitlines()[0][:60]
            self._bars.update(self._task, detail=self._outcome)

    def event(self, event: BuildEvent) -> None:
        stage = event.stage if event.attempt <= 1 else f"{event.stage} (attempt {event.attempt})"
        self.show(stage, event.done, event.total, event.unit, event.message)

    def counter(self, stage: str, unit: str = "bytes") -> Progress:
        return lambda done, total: self.show(stage, done, total, unit)

    def _finish(self) -> None:
        if self._bars and self._task is not None:
            self._bars.update(self._task, completed=1, total=1, detail=self._outcome)


def _bars() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(finished_text="[green]✓"),
        progress.TextColumn("{task.description:8}", markup=False),
        progress.BarColumn(24),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", style="dim", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=5,
    )
