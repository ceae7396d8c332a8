"""The scheduler and the cache groups without a model. A pretend device checks what every token would read."""

import random
from collections import defaultdict, deque

import pytest
import torch

from model_executors.native.cache.cache_map import CacheMap
from model_executors.native.cache.kv_cache import KvCache
from model_executors.native.cache.layout import lay_out
from model_executors.native.cache.needs import WHOLE_SOURCE, CacheNeed, StateNeed, earlier_tokens
from model_executors.native.cache.tiered_pool import HostTier
from model_executors.native.scheduling.job import Job
from model_executors.native.scheduling.pacing import Pacer
from model_executors.native.scheduling.scheduler import Scheduler, StepLimits
from model_executors.native.scheduling.step import SOURCE_LENS
from model_executors.protocol import Decoding, Request
from tests.native.cache_audit import audit

FULL = earlier_tokens()


def layers(count, retention=FULL, vectors=2, size=8, dtype=torch.bfloat16):
    return [CacheNeed(retention, vectors, size, dtype) for _ in range(count)]


class Machine:
    """A slot of its memory holds the source and the tokens that the keys in it were computed from.

    Its transfers run at any time that a GPU's could. It is a follower too: the leader's may end before its own.
    """

    def __init__(self, needs, tokens, step_tokens=32, page_size=4, rows=8, checks=True, host_tokens=0, paced=False):
        states = [need for need in needs if isinstance(need, StateNeed)]
        self.layout = lay_out([need for need in needs if need not in states], page_size, states)
        host = HostTier(host_tokens // page_size * self.layout.page_blocks, lambda: self.finished)
        self.cache = CacheMap(self.layout, tokens // page_size, reuse=True, host=host if host_tokens else None)
        self.host, self.transfers, self.finished, self.bus_is_free = {}, deque(), 0, True
        # A token takes a unit of time.
        self.time, self.pacer = 0, Pacer(20, 2, lambda: self.time) if paced else None
        self.scheduler = Scheduler(self.cache, StepLimits(rows, step_tokens), lambda job: True, pacer=self.pacer)
        self.memory, self.tables = defaultdict(lambda: [None] * page_size), {}
        self.checks, self.rng, self.jobs = checks, random.Random(0), []

    def submit(self, prompt, source=None, **decoding):
        number = len(self.jobs)
        job = Job(Request(id=number, prompt=list(prompt), source=source, decoding=Decoding(**decoding)), number, 10**6)
        assert self.cache.most_blocks(job, job.max_len - 1) <= self.cache.pool.total
        self.jobs.append(job)
        self.scheduler.add(job)
        return job

    def run(self):
        for steps in range(10_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return steps
            self.step()
        raise AssertionError("the scheduler is stuck")

    def step(self):
        step = self.scheduler.schedule()
        if self.pacer:
            self.time += len(step.decodes) + sum(len(chunk.tokens) for chunk in step.chunks)
            if work := self.pacer.work(step):
                self.pacer.timed(work, work.tokens)
        if self.checks:
            self.compute(step)
            audit(self.scheduler)
        drawn = step.decodes + [sequence for chunk in step.chunks for sequence, _ in chunk.draws]
        for sequence in drawn:
            sequence.unread -= 1
        for job in dict.fromkeys(sequence.job for sequence in drawn):
            if job.beams:
                self.move_beams(job)
            job.awaits_host = False
            for sequence in [each for each in job.sequences if job.beams or each in drawn]:
                sequence.tokens.append(self.rng.randrange(3))
                if len(sequence.tokens) == job.max_len:
                    self.end(sequence)

    def move_beams(self, job):
        parents = self.rng.choices(job.sequences, k=job.width)
        for heir in [beam for beam in job.sequences if beam.generated and beam not in parents]:
            parent = self.rng.choice(parents)
            last = (len(parent.tokens) - 1) // self.layout.page_size
            for retention, own in self.layout.groups.items() if self.checks else ():
                for table in own if retention != WHOLE_SOURCE else ():
                    self.copy_block(table, parent, heir, last)
                    self.tables.update(
                        {(table, heir.row, at): self.tables[table, parent.row, at] for at in range(last)}
                    )
            for column in range(1, 1 + self.layout.state_blocks) if self.checks else ():
                self.copy_block(self.layout.state_table, parent, heir, column)
            self.cache.follow(parent, heir)
            heir.follow(parent)

    def copy_block(self, table, parent, heir, column):
        self.memory[self.tables[table, heir.row, column]] = self.memory[self.tables[table, parent.row, column]][:]

    def end(self, sequence):
        self.scheduler.retire(sequence)
        sequence.job.sequences.remove(sequence)
        if not sequence.job.sequences:
            self.scheduler.remove(sequence.job)

    def compute(self, step):
        if step.transfers:
            self.transfers.append((step.transfers.evicted, True))
            self.transfer(step.transfers.awaited)
        self.transfer_some()
        self.memory.update({target: self.memory[source][:] for source, target in step.block_copies})
        if step.transfers:
            self.transfers += [(step.transfers.restored, False), (step.transfers.ahead, True)]
        self.transfer_some()
        for table, row, first, entries in step.page_runs:
            self.tables.update({(table, row, column): entry for column, entry in enumerate(entries, first)})
        tokens = [(sequence, sequence.computed - 1) for sequence in step.decodes]
        tokens += [(each.sequence, each.start + at) for each in step.chunks for at in range(len(each.tokens))]
        tables = [(retention, table) for retention, own in self.layout.groups.items() for table in own]
        for retention, table in tables:
            if retention == WHOLE_SOURCE:
                written = [(job.sequences[0], at) for job in step.encoded for at in range(job.source_len)]
            else:
                written = tokens
            for sequence, at in written:
                page, offset = self.slot(table, sequence, at)
                page[offset] = content(retention, table, sequence, at)
        for retention, table in tables:
            for sequence, position in tokens:
                for at in self.visible(retention, sequence, position):
                    page, offset = self.slot(table, sequence, at)
                    assert page[offset] == content(retention, table, sequence, at)
        self.advance_states(tokens)

    def transfer_some(self):
        if self.transfers and self.bus_is_free and self.rng.random() < 0.3:
            self.finished = max(self.finished, self.rng.choice(self.transfers)[0].number)
            self.transfer(self.rng.choice([0, self.finished]))
        elif self.transfers and self.bus_is_free and self.rng.random() < 0.1:
            self.transfer(self.transfers[-1][0].number)

    def transfer(self, last):
        while self.transfers and self.transfers[0][0].number <= last:
            (number, blocks, host_blocks), to_host = self.transfers.popleft()
            for block, host_block in zip(blocks, host_blocks, strict=True):
                if to_host:
                    self.host[host_block] = self.memory[block][:]
                else:
                    self.memory[block] = self.host[host_block][:]
            self.finished = max(self.finished, number)

    def advance_states(self, tokens):
        """Each block of a state holds its column and the tokens so far."""
        for sequence, position in tokens:
            for column in range(1, 1 + self.layout.state_blocks):
                block = self.memory[self.tables[self.layout.state_table, sequence.row, column]]
                assert not position or block[0] == (column, sequence.tokens[:position])
                block[:] = [(column, sequence.tokens[: position + 1])] * len(block)

    def visible(self, retention, sequence, position):
        if retention == WHOLE_SOURCE:
            assert self.tables[SOURCE_LENS, sequence.row, 0] == sequence.job.source_len
            return range(sequence.job.source_len)
        window = retention.window or position + 1
        return [at for at in range(position + 1) if at > position - window or at < retention.sinks]

    def slot(self, table, sequence, position):
        column, offset = divmod(position, self.layout.page_size)
        return self.memory[self.tables[table, sequence.row, column]], offset


def content(retention, table, sequence, position):
    return table, sequence.job.source, position if retention == WHOLE_SOURCE else sequence.tokens[: position + 1]


MODELS = {
    "unequal-pages": (layers(1) + layers(3, earlier_tokens(9)), 84),
    "three-windows": (
        [*layers(2, earlier_tokens(1)), *layers(1, earlier_tokens(8, 5)), *layers(1, earlier_tokens(13))],
        64,
    ),
    "with-a-source": (layers(1) + layers(1, earlier_tokens(6, 1)) + layers(3, WHOLE_SOURCE), 128),
    "with-states": ([*layers(1), *layers(1, earlier_tokens(9)), StateNeed(11, 8), StateNeed(5, 4)], 112),
}


@pytest.mark.parametrize("seed, host_tokens", [(0, 0), (1, 0), (2, 48), (3, 400)])
@pytest.mark.parametrize("model", MODELS)
def test_every_token_reads_its_own_past_and_no_block_leaks(model, seed, host_tokens):
    rng, machine = random.Random(seed), Machine(*MODELS[model], host_tokens=host_tokens, paced=seed % 2)
    stems = [rng.choices(range(3), k=40) for _ in range(2)]
    for _ in range(80):
        prompt = rng.choice(stems)[: rng.randrange(40)] + rng.choices(range(3), k=rng.randint(1, 5))
        source = rng.choice(stems)[: rng.choice([3, 10])] if machine.layout.source_blocks else None
        width = rng.choice([{}, {}, {"n": 3}, {"beam_width": 3}])
        machine.submit(
            prompt, source, max_tokens=rng.randint(1, 10 if width else 30), priority=rng.randrange(2), **width
        )
        for _ in range(rng.randrange(10)):
            machine.step()
        if (victim := rng.choice(machine.jobs[-8:])).sequences and not victim.beams and rng.random() < 0.3:
            machine.end(victim.sequences[0])
    machine.run()
    audit(machine.scheduler)
    assert machine.scheduler.preemptions and machine.scheduler.cached_tokens
    assert machine.cache.pool.free == machine.cache.pool.total
    assert bool(machine.cache.host_stats().restored_pages) == bool(host_tokens)


def test_a_hit_needs_the_window_before_it_and_nothing_older():
    machine = Machine(layers(1) + layers(1, earlier_tokens(9)), 32, step_tokens=8)
    machine.submit(range(41), max_tokens=1)
    machine.run()
    # Of the window group's ten pages, the first few had to make way for the last.
    early, whole = (Job(Request(id=0, prompt=[*range(n), 0], decoding=Decoding(max_tokens=1)), 0, 99) for n in (12, 40))
    assert [machine.cache.find(job).tokens for job in (early, whole)] == [0, 40]


def test_generated_pages_that_left_the_window_can_be_reused():
    machine = Machine(layers(1) + layers(1, earlier_tokens(9)), 256)
    answer = machine.submit(range(5), max_tokens=60).sequences[0]
    machine.run()
    turn = machine.submit([*answer.tokens[:30], 7], max_tokens=1)
    machine.run()
    assert turn.cached_tokens == 28


def cached_tokens(machine, *prompts, **decoding):
    jobs = []
    for prompt in prompts:
        jobs.append(machine.submit(prompt, **{"max_tokens": 1} | decoding))
        machine.run()
    return [job.cached_tokens for job in jobs]


HYBRID = [*layers(1), StateNeed(16, 8)]


def test_a_hybrid_reuses_a_chat_whether_or_not_the_template_keeps_the_answer():
    machine = Machine(HYBRID, 1024)
    history, opening = list(range(10, 70)), [7, 8, 9]
    answer = machine.submit(history + opening, max_tokens=40).sequences[0]
    machine.run()
    # One snapshot for the prompt and one for the output, however long that is.
    assert sum(size == machine.layout.state_blocks for size in machine.cache.pool._idle.values()) == 2
    assert cached_tokens(machine, [*answer.tokens, 5], [*history, 7, 6, *range(30)]) == [100, 44]


def test_a_hybrid_reuses_a_system_prompt_once_two_requests_have_shared_it():
    prompts = [[*range(42), *[last] * 30] for last in (100, 101, 102)]
    assert cached_tokens(Machine(HYBRID, 1024), *prompts) == [0, 0, 40]


END = 99


def test_a_hybrid_reuses_a_system_prompt_from_its_second_chat():
    """The first two questions begin alike, so the place where their prompts part is of no use to the third."""
    questions = [50] * 9 + [51] * 30, [50] * 9 + [52] * 30, [53] * 30
    chats = [[END, *range(41), END, *question, END] for question in questions]
    assert cached_tokens(Machine(HYBRID, 1024), *chats, end_ids=(98, END)) == [0, 40, 40]


def test_chats_that_arrive_together_read_their_system_prompt_once():
    machine = Machine(HYBRID, 1024, step_tokens=256)
    jobs = [machine.submit([*range(42), END, *[own] * 30], max_tokens=2, end_ids=(END,)) for own in range(50, 54)]
    machine.run()
    assert [job.cached_tokens for job in jobs] == [0, 40, 40, 40]


def test_a_long_output_takes_few_snapshots_and_a_next_turn_one():
    machine, copies = Machine(HYBRID, 2048, page_size=16), []
    compute = machine.compute
    machine.compute = lambda step: copies.extend(step.block_copies) or compute(step)
    machine.submit(range(64), max_tokens=128)
    machine.run()
    # At 48 for the prompt, and at 64, 128 and 176 for the output.
    assert len(copies) == 4 * machine.layout.state_blocks
    # Its pages reach 16 tokens beyond the snapshot, which is not worth another.
    assert cached_tokens(machine, [*range(64), *[70] * 40]) == [48]
    assert len(copies) == 6 * machine.layout.state_blocks


@pytest.mark.parametrize("model", MODELS)
def test_an_evicted_prefix_comes_back_from_the_host_while_others_decode(model):
    needs, tokens = MODELS[model]
    machine = Machine(needs, 2 * tokens, host_tokens=40 * tokens)
    source = {"source": [1] * 9} if machine.layout.source_blocks else {}
    prompts = [[first, *range(40)] for first in range(12)]
    *_, on_device = cached_tokens(machine, prompts[0], prompts[0], **source)
    cached_tokens(machine, *prompts[1:], **{name: [2] * 9 for name in source})
    machine.transfer(10**9)
    other = machine.submit([77], max_tokens=9, **{name: [3] for name in source}).sequences[0]
    again, machine.bus_is_free = machine.submit(prompts[0], max_tokens=1, **source), False
    for _ in range(5):
        machine.step()
    assert (other.generated, again.sequences[0].generated) == (5, 0)
    machine.bus_is_free = True
    machine.run()
    assert again.cached_tokens == on_device > 0


def test_no_step_waits_for_an_eviction_and_a_moving_snapshot_stays_on_the_device():
    machine, evicted = Machine(HYBRID, 512, host_tokens=2048), []
    compute = machine.compute
    machine.compute = lambda step: (
        evicted.extend(step.transfers.evicted.blocks if step.transfers else ()) or compute(step)
    )
    cached_tokens(machine, *([first] * 40 for first in range(12)))
    assert machine.cache.pool.offloaded_blocks > machine.cache.pool.total and not evicted
    machine.step()
    before = machine.cache.pool.offloaded_blocks
    machine.submit([77], max_tokens=150)
    machine.run()
    machine.step()
    assert machine.cache.pool.offloaded_blocks - before == 150 // 4 + machine.layout.state_blocks


def test_a_snapshot_serves_a_request_that_needs_its_blocks():
    machine = Machine(HYBRID, 40 + 16)
    machine.submit(range(24), max_tokens=1)
    machine.run()
    assert cached_tokens(machine, [*range(8), *[50] * 30]) == [8]


def test_a_paced_prompt_leaves_room_for_another_tenants():
    machine = Machine(layers(1), 4096, step_tokens=256, paced=True)
    cached_tokens(machine, *([first] * first for first in range(4, 10)))
    machine.submit([1], max_tokens=50)
    machine.step()
    long = machine.submit(range(900), max_tokens=1).sequences[0]
    machine.step()
    short = Job(Request(id=99, prompt=[2] * 8, decoding=Decoding(max_tokens=1), tenant="another"), 99, 10**6)
    machine.scheduler.add(short)
    machine.step()
    assert not short.sequences and long.computed < 32


def test_gemma_2s_windows_make_room_for_a_third_more_sequences():
    machine = Machine(layers(21) + layers(21, earlier_tokens(4096)), 16 * 8192, 8192, 16, rows=32, checks=False)
    for number in range(24):
        machine.submit([number] * 8160, max_tokens=32)
    most = 0
    while machine.scheduler.running or machine.scheduler.waiting:
        machine.step()
        most = max(most, sum(job.sequences[0].generated > 0 for job in machine.scheduler.running))
    assert (most, machine.scheduler.preemptions) == (21, 0)


def test_a_prompt_that_fills_the_cache_still_goes_in_long_chunks():
    machine = Machine(layers(1) + layers(1, earlier_tokens(16)), 2064, 256, 16, checks=False)
    machine.submit(range(4096), max_tokens=1)
    assert machine.run() < 4096 / 256 + 10


@pytest.mark.parametrize(
    "needs, tables, waste",
    [
        (layers(32, vectors=16, size=128), [1], 0),
        (layers(24) + layers(24, WHOLE_SOURCE), [1, 1], 0),
        (layers(21) + layers(21, earlier_tokens(4096)), [1, 1], 0),
        (layers(8) + layers(40, earlier_tokens(1024)), [1, 5], 0),
        (layers(10) + layers(52, earlier_tokens(1024)), [1, 5], 0.07),
        (layers(10, vectors=8, size=512) + layers(50, earlier_tokens(1024), 32, 256), [1, 9], 0.1),
        (layers(27, vectors=1, size=576) + layers(1, size=128) + layers(1, size=24, dtype=torch.float32), [1], 0.12),
    ],
    ids=["llama", "t5", "gemma2", "five-to-one", "gemma3-27b", "two-head-sizes", "latent-and-others"],
)
def test_layers_are_packed_tightly_and_apart(needs, tables, waste):
    # A need that is named twice stands for layers that share their keys and values.
    layout = lay_out([*needs, needs[0]], 16)
    assert [len(own) for own in layout.groups.values()] == tables
    assert (
        sum(16 * need.vectors * need.vector_bytes for need in needs) >= (1 - waste) * sum(tables) * layout.block_bytes
    )
    cache = KvCache.reserved(layout, 1, 32, 32, torch.device("cpu"))
    pages = [cache.pages(need) for need in needs]
    for number, own in enumerate(pages):
        assert own.page_stride * own.data.shape[3] == own.data.stride(1)
        own.data[:, own.table[1]] = number
    assert all((own.data[:, own.table[1]] == number).all() for number, own in enumerate(pages))
