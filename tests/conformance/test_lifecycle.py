from tests.native.oracle import random_prompts
from tests.support.services import wait_until

[PROMPT] = random_prompts([9])
LONG = {"max_tokens": 110, "ignore_eos": True, "temperature": 0}


def test_a_waiting_request_can_be_cancelled_or_pass_its_deadline(model):
    served = model()
    with served.client.session() as session:
        # Each fills the batch for 110 steps, so that the others still wait however late a cancel arrives.
        blocking = LONG | {"n": 8, "temperature": 1.0, "priority": 9}
        ahead = [session.submit(served.name, PROMPT, **blocking) for _ in range(30)]
        late = session.submit(served.name, PROMPT, deadline_seconds=0.001, **LONG)
        cancelled = session.submit(served.name, PROMPT, **LONG)
        session.cancel(cancelled)
        ended = {}
        for result in session.results():
            ended[result.request_id] = result
            if result.request_id in (late, cancelled) and ended.keys() >= {late, cancelled}:
                for request_id in ahead:
                    session.cancel(request_id)
    assert (ended[late].finish_reason, ended[cancelled].finish_reason) == ("deadline", "cancelled")
    assert {len(ended[request_id].sequences) for request_id in ahead} == {8}
    assert served.generate(PROMPT, max_tokens=4).token_ids == served.oracle.tokens(PROMPT, 4)


def test_a_bad_request_fails_alone(model):
    served = model()
    bad = [{"prompt": [5, 320]}, {"prompt": [5] * 97}, {"prompt": PROMPT, "beam_width": 5}, {"prompt": [], "n": 1}]
    *failures, good = served.generate_many([*bad, PROMPT], max_tokens=8, raise_errors=False)
    assert {failure.summary.error.code.name for failure in failures} == {"INVALID_ARGUMENT"}
    assert good.token_ids == served.oracle.tokens(PROMPT, 8)


def test_more_requests_than_the_batch_holds_and_the_statistics_after(model):
    served, prompts = model(), random_prompts([5] * 20)
    results = served.generate_many(prompts, max_tokens=3)
    assert [result.token_ids for result in results] == [served.oracle.tokens(prompt, 3) for prompt in prompts]

    def idle():
        stats = served.client.get_model(served.name).stats
        return stats.steps > 0 and stats.running == stats.waiting == 0 and stats.total_pages > 0

    wait_until(idle)
