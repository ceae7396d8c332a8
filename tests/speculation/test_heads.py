"""EAGLE-3 heads and MTP layers compute what their references do, in every round of the real step loop."""

import json

import pytest
import torch

from model_executors.native.speculation.model_drafter import ModelDrafter
from tests.native.oracle import Oracle, random_prompts
from tests.speculation import record_speculators as recorded
from tests.speculation.heads import (
    HAS_MTP,
    NVIDIA_VARIANTS,
    TARGET,
    VARIANTS,
    Eagle3,
    Mtp,
    draft_logits,
    with_mtp_layer,
)
from tests.speculation.support import convert, generate
from tests.support.tiny_models import VOCAB_SIZE, reference_model

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def target(source):
    return reference_model(source("llama", **TARGET))


@pytest.fixture
def proposals(monkeypatch):
    """Of one sequence at a time: each round's tokens so far, its drafts, and their logits."""
    rounds, rows = [], []
    propose, logits = ModelDrafter.propose, ModelDrafter._logits

    def watched(drafter, step, count):
        rows.clear()
        drafts = propose(drafter, step, count)
        if rows:
            tokens = [*step.drawing[0].sequence.tokens, *step.drawn[0, : 1 + step.accepted[0]].tolist()]
            rounds.append((tokens, drafts[0].tolist(), torch.cat(rows).cpu()))
        return drafts

    monkeypatch.setattr(ModelDrafter, "propose", watched)
    monkeypatch.setattr(ModelDrafter, "_logits", lambda *arguments: rows.append(logits(*arguments)) or rows[-1])
    return rounds


def assert_follows(reference, driver, proposals):
    """The noise that drafter and model share makes even a random head right part of the time."""
    prompt, other = random_prompts([27, 3])
    options = {"max_tokens": 14, "temperature": 5.0, "seed": 1}
    [answer], drafted, accepted = generate(driver, [prompt], **options)
    assert 0 < accepted < drafted
    # The last entry of a head's page was made from the first token of the next.
    for tokens, reused in ((prompt + answer + other, 40), (prompt[:24] + other, 16)):
        before = driver.executor.stats().cached_tokens
        generate(driver, [tokens], **options | {"max_tokens": 4})
        found = driver.executor.stats().cached_tokens - before
        assert 0 < found <= reused if driver.executor._cache.states else found == reused
    assert len(proposals) > 5
    for tokens, drafts, logits in proposals:
        torch.testing.assert_close(logits, draft_logits(reference, tokens, drafts), atol=3e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_head_gives_what_speculators_gave(target, variant):
    head = Eagle3(target, **VARIANTS[variant])
    logits = draft_logits(head, recorded.TOKENS, recorded.DRAFTS)[:, head.ids[: recorded.COLUMNS]]
    theirs = json.loads(recorded.RECORD.read_text())["logits"][variant]
    torch.testing.assert_close(logits, torch.tensor(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "layout, variant",
    [
        ("sglang", "plain"),
        pytest.param("sglang", "a norm each", marks=slow),
        *(pytest.param("speculators", variant, marks=slow) for variant in list(VARIANTS)[1:]),
        *(pytest.param("nvidia", variant, marks=slow) for variant in NVIDIA_VARIANTS),
    ],
)
def test_an_eagle3_head_gives_the_references_logits(source, target, proposals, tmp_path, device, layout, variant):
    head = Eagle3(target, **(VARIANTS | NVIDIA_VARIANTS)[variant])
    start = convert(source("llama", **TARGET), head.save(tmp_path / "head", layout), tmp_path / "artifact")
    driver = start(device=device, max_num_tokens=16, max_batch_size=2, max_draft_tokens=3)
    assert driver.executor.capabilities.drafter == "eagle3"
    assert_follows(head, driver, proposals)


@pytest.mark.skipif(not HAS_MTP, reason="this transformers cannot run an MTP layer alone")
@pytest.mark.parametrize(
    "family",
    [
        "qwen3.5",
        *(pytest.param(each, marks=slow) for each in ("deepseek-v3", "glm4-moe", "glm4-moe-lite", "qwen3-next")),
    ],
)
def test_an_mtp_layer_gives_the_logits_of_transformers(source, proposals, tmp_path, device, family):
    folder = with_mtp_layer(family, source(family), tmp_path)
    driver = convert(folder, "mtp", tmp_path / "artifact")(
        device=device, max_num_tokens=16, max_batch_size=2, max_draft_tokens=2
    )
    assert driver.executor.capabilities.drafter == "mtp"
    assert_follows(Mtp(folder), driver, proposals)


@slow
def test_a_trained_head_is_accepted_only_when_it_is_wired_right(source, target, tmp_path, device):
    prompts = random_prompts([8] * 8, seed=3)
    answers = [Oracle(target).tokens(prompt, 24, eos_token_id=[10**6]) for prompt in prompts]
    tokens = torch.cat([torch.tensor(prompts), torch.tensor(answers)], 1)

    def acceptance(lead, dtype="float32"):
        """Of a head that is trained on the states `lead` positions after those that it should read."""
        head = Eagle3(target, VOCAB_SIZE)
        features, optimizer = head.features(tokens)[:, lead : lead + 30], torch.optim.Adam(head.parameters(), 1e-2)
        for _ in range(40):
            logits = head(head.read(features), tokens[:, 1:-1])[1]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits[:, 7:].mT, tokens[:, 9:]).backward()
            optimizer.step()
        saved = head.save(tmp_path / f"head {lead} {dtype}")
        start = convert(source("llama", **TARGET), saved, tmp_path / f"artifact {lead} {dtype}", dtype=dtype)
        found, drafted, accepted = generate(start(device=device, max_draft_tokens=1), prompts)
        assert found == answers or dtype != "float32"
        return accepted / drafted

    assert acceptance(0) > 0.95
    assert acceptance(1) < 0.3
    if device == "cuda":
        # There a head of 16 bits is rounded to 8.
        assert acceptance(0, "float16") > 0.8
