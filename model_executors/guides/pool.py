"""Spreads guides over grammar processes, and keeps a slow or crashing grammar away from the others.

A guide is its grammar and its tokens so far, so it can start again in any process. One that holds up a quick process
moves to a slow one, and one that overruns or crashes there fails. Either way that process is replaced.
"""

import itertools
import os
import select
from collections.abc import Iterable
from pathlib import Path

import msgspec

from model_executors.guides.guide import Guide
from model_executors.guides.messages import Answer, Grammar, Vocabulary
from model_executors.guides.process import GrammarProcess
from model_executors.protocol import Decoding
from service_core.errors import InvalidArgument, ServiceError, Unavailable
from service_core.processes.children import ForkServer

_PRELOAD = ["model_executors.guides.child", "model_executors.guides.grammars:vocabulary"]
# CPU time for compiling a grammar or computing one mask.
QUICK_SECONDS = 0.1
MOST_SECONDS = 10.0
# A process that uses no CPU and gives no answer is given up after this long.
_SILENT_SECONDS = 120.0
# A process that has a grammar compiled takes this many more guides than one that has not.
_AFFINITY = 8
_KEPT_OPENINGS = 64
# A process can die of another guide's memory, or of being killed, so that one death proves nothing.
_MOST_SUSPICION = 3
_ids = itertools.count(1)


class Guides:
    """For one artifact and one thread. The first guide takes about a second, while the vocabulary is indexed."""

    def __init__(self, artifact_folder: Path, vocab_size: int) -> None:
        # Read now, while the artifact's files are being checked. Without one, each guide is refused.
        tokenizer = artifact_folder / "tokenizer" / "tokenizer.json"
        self._vocabulary = Vocabulary(tokenizer.read_bytes() if tokenizer.exists() else b"", vocab_size)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._most_processes = {False: min(max(2, cores * 3 // 4), 12), True: min(max(2, cores // 4), 4)}
        # For replies and for the other grammars, which read the vocabulary differently.
        self._forks: dict[bool, ForkServer] = {}
        self._processes: list[GrammarProcess] = []
        self._placed: dict[int, Guide] = {}
        # Guides at the start of their grammars, least recently used first.
        self._openings: dict[tuple[Grammar, tuple[int, ...]], Guide] = {}

    @property
    def unanswered(self) -> int:
        return sum(len(process.owed) for process in self._processes)

    def open(self, decoding: Decoding) -> Guide:
        key = Grammar.of(decoding), decoding.end_ids
        if opening := self._openings.pop(key, None):
            self._openings[key] = opening
            return opening.copy()
        guide = Guide(*key)
        self._place(guide)
        return guide

    def accept(self, guide: Guide, *tokens: int, drafts: Iterable[int] = ()) -> None:
        """The guide is not ready again until `exchange` has brought its answer."""
        guide.tokens += tokens
        guide.ready, guide.ahead = False, ()
        if guide.process is None:
            self._place(guide)
        else:
            guide.process.advance(guide.id, tokens, tuple(drafts))

    def release(self, guide: Guide) -> None:
        """Work on it stops. It can still accept a token if it is ready."""
        if guide.process is not None:
            guide.process.drop(guide.id)
            guide.process = None
            del self._placed[guide.id]

    def exchange(self, timeout: float = 0) -> None:
        """Send what has been asked, and take the answers that have come, waiting up to `timeout` for the first."""
        working, sockets = [], select.poll()
        for process in [process for process in self._processes if process.has_work]:
            try:
                process.flush()
            except ConnectionError:
                self._bury(process)
                continue
            if process.owed:
                working.append(process)
                sockets.register(process.socket, select.POLLIN)
        readable = dict(sockets.poll(timeout * 1000)) if working else {}
        for process in working:
            try:
                if process.socket.fileno() in readable:
                    for answer in process.answers():
                        self._take(process, answer)
                self._watch(process)
            except (EOFError, ConnectionError):
                self._bury(process)

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._processes = []
        for forks in self._forks.values():
            forks.close()

    def _place(self, guide: Guide) -> None:
        def load(process: GrammarProcess) -> int:
            return len(process.guides) - _AFFINITY * (guide.grammar in process.grammars)

        forks = self._forks.get(is_reply := guide.grammar.is_reply)
        suitable = [process for process in self._processes if process.slow == guide.slow and process.forks is forks]
        best = min(suitable, key=load, default=None)
        if best is None or (load(best) > 0 and len(suitable) < self._most_processes[guide.slow]):
            try:
                if forks is None:
                    vocabulary = msgspec.structs.replace(self._vocabulary, all_text=is_reply)
                    forks = self._forks[is_reply] = ForkServer(_PRELOAD, msgspec.msgpack.encode(vocabulary))
                self._processes.append(best := GrammarProcess(forks, guide.slow))
            except OSError as error:
                guide.ready, guide.error = True, _no_process(guide, f"cannot start ({error})")
                return
        guide.process, guide.id = best, next(_ids)
        self._placed[guide.id] = guide
        best.start(guide.id, guide.grammar, guide.end_ids, guide.tokens)

    def _take(self, process: GrammarProcess, answer: Answer) -> None:
        if answer.guide not in process.guides:
            return
        guide = self._placed[answer.guide]
        if answer.failure:
            self._fail(guide, answer.failure.error())
            return
        guide.ready, guide.mask = True, answer.mask
        if answer.ahead:
            guide.ahead = [mask for _, mask in answer.ahead if mask]
        guide.lagging |= answer.lagging
        if guide.lagging and not process.slow:
            guide.slow = True
            self.release(guide)
        elif not guide.tokens:
            self.release(guide)
            self._openings[guide.grammar, guide.end_ids] = guide.copy()
            if len(self._openings) > _KEPT_OPENINGS:
                del self._openings[next(iter(self._openings))]

    def _watch(self, process: GrammarProcess) -> None:
        # Read once, and first: the process can go on to another guide at any moment.
        current = process.working_on
        cpu_seconds, seconds = process.stuck_for()
        if seconds > _SILENT_SECONDS:
            self._bury(process)
        elif cpu_seconds > QUICK_SECONDS and current in process.owed:
            if current not in process.guides:
                self._replace(process)
            elif not process.slow:
                self._demote(self._placed[current])
                self._replace(process)
            elif cpu_seconds > MOST_SECONDS:
                guide = self._placed[current]
                self._fail(guide, _too_complex(guide, f"needs over {MOST_SECONDS:g} s to compile it or to find a mask"))
                self._replace(process)

    def _bury(self, process: GrammarProcess) -> None:
        if (current := process.working_on) in process.guides:
            guide = self._placed[current]
            guide.suspicion += 2
            if guide.suspicion < _MOST_SUSPICION:
                self._demote(guide)
            else:
                self._fail(guide, _too_complex(guide, "runs out of stack or memory on it"))
        elif current not in process.owed:
            for guide in [self._placed[each] for each in process.guides & process.owed]:
                guide.suspicion += 1
                if guide.suspicion >= _MOST_SUSPICION and guide.process:
                    self._fail(guide, _no_process(guide, "keeps ending"))
        self._replace(process)

    def _replace(self, process: GrammarProcess) -> None:
        self._processes.remove(process)
        process.close()
        for guide in [self._placed.pop(each) for each in sorted(process.guides)]:
            guide.process = None
            if not guide.ready:
                self._place(guide)

    def _demote(self, guide: Guide) -> None:
        for each in self._alike(guide):
            each.slow = True

    def _fail(self, guide: Guide, error: ServiceError) -> None:
        for each in self._alike(guide):
            each.ready, each.error = True, error
            self.release(each)

    def _alike(self, guide: Guide) -> list[Guide]:
        """The guide, and those that wait for the same grammar to compile and would fare no better."""
        if guide.tokens:
            return [guide]
        return [each for each in self._placed.values() if not each.tokens and each.grammar == guide.grammar]


def _too_complex(guide: Guide, cause: str) -> ServiceError:
    return InvalidArgument("INVALID_GUIDE", f"{guide.grammar.field} is too complex: llguidance {cause}. Simplify it.")


def _no_process(guide: Guide, cause: str) -> ServiceError:
    return Unavailable("PROCESS_START_FAILED", f"The process that runs {guide.grammar.field} {cause}. Try again.")
