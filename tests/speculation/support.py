from builder_service.convert import plan_conversion
from builder_service.drafters.plan import plan_drafter
from model_executors import open_executor
from model_executors.protocol import Decoding, Request
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from tests.native.cache_audit import audit
from tests.native.driving import Driver


def convert(source, drafter, folder, **options):
    """Returns a function from load options to a `Driver`."""
    options = {"dtype": "float32", "max_beam_width": 4, "tokens_per_block": 8} | options
    conversion = plan_conversion(source, BuildOptions(**options))
    conversion.write(folder)
    if drafter:
        plan_drafter(str(drafter), source, conversion).write(folder)

    def start(**load):
        load = {"speculation": "always", "overlap": True, "kv_cache_tokens": 1024, "max_batch_size": 16} | load
        return Driver(open_executor("native", folder, conversion.limits, LoadOptions(**load)))

    return start


def generate(driver, prompts, max_tokens=24, lora=None, **options):
    """Each prompt's tokens, and how many drafts were checked and accepted for them all."""
    before, decoding = driver.executor.stats(), Decoding(max_tokens=max_tokens, **options)
    numbered = enumerate(prompts, len(driver.answers))
    answers = driver.run(*(Request(id=id, prompt=prompt, decoding=decoding, lora=lora) for id, prompt in numbered))
    assert [answer.failure for answer in answers] == [None] * len(prompts)
    after = driver.executor.stats()
    assert_idle(driver.executor)
    tokens = [answer.tokens[0] for answer in answers]
    return tokens, after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens


def assert_idle(executor):
    audit(executor._scheduler)
    if pages := getattr(executor._rank.drafter, "pages", None):
        assert (pages.holdings, pages.pool.free) == ({}, pages.pool.total)
