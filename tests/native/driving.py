"""Drives an executor in this process, where a test decides what happens between any two steps."""

import random
from collections import defaultdict
from concurrent import futures
from dataclasses import dataclass, field

from builder_service.convert import plan_conversion
from model_executors import open_executor
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions


def convert(source, folder, **options):
    """Returns a function from load options to an executor."""
    conversion = plan_conversion(source, BuildOptions(**{"dtype": "float32", "max_beam_width": 4} | options))
    conversion.write(folder, lambda done, total: None)
    return lambda **load: open_executor("native", folder, conversion.limits, LoadOptions(**load))


@dataclass
class Answer:
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    reasons: dict = field(default_factory=dict)
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    failure: object = None
    ended: bool = False


class Driver:
    def __init__(self, executor):
        self.executor = executor
        self.answers = {}
        self.end_order = []

    def submit(self, *requests):
        self.answers |= {request.id: Answer() for request in requests}
        self.executor.submit(requests)

    def poll(self):
        for output in self.executor.poll(0.001):
            answer = self.answers[output.request_id]
            assert not answer.ended, "an output after the final one"
            if output.details:
                answer.failure = output.details.failure
                answer.logprobs[output.index] += [entry.logprob for entry in output.details.logprobs]
                answer.logprobs["prompt"] += [entry.logprob for entry in output.details.prompt_logprobs]
            if not answer.failure:
                assert output.index not in answer.reasons, "an output after its sequence's end"
                answer.tokens[output.index] += output.token_ids
            if output.finish_reason:
                answer.reasons[output.index] = output.finish_reason
            if output.final:
                answer.ended = True
                self.end_order.append(output.request_id)

    def run(self, *requests):
        """Submit, and poll until every request has ended."""
        self.submit(*requests)
        for _ in range(100_000):
            if all(answer.ended for answer in self.answers.values()):
                return [self.answers[request.id] for request in requests]
            self.poll()
        raise AssertionError("the executor is stuck")

    def in_lockstep(self, late_masks=0.0):
        """Make the steps the same in every run, however fast the grammar processes and the adapters' threads are.

        `late_masks` is the share of the executor's looks for masks that find none.
        """
        executor, chance = self.executor, random.Random(0)
        guides, exchange = executor._intake.guides, executor._intake.guides.exchange

        def exchange_all(timeout=0):
            if chance.random() >= late_masks:
                exchange()
                while guides.unanswered:
                    exchange(0.01)

        guides.exchange, executor._guidance._wait = exchange_all, lambda guides: None
        if executor._lora:
            pool = executor._lora._loader._pool
            submit = pool.submit
            pool.submit = lambda *arguments: futures.wait([submit(*arguments)]).done.pop()
        return self
