"""The sampler's operations at a real vocabulary's size, against their definitions."""

import random
from array import array

import numpy as np
import pytest
import torch

from model_executors.native.sampling import counts as counts_module
from model_executors.native.sampling.counts import Counts
from model_executors.native.sampling.edits import Editor, followers
from model_executors.native.sampling.scores import Logprobs
from model_executors.native.sampling.settings import _decayed_top_p
from model_executors.native.sampling.top_k import top_k
from model_executors.native.scheduling.job import Job
from model_executors.native.speculation.guesses import guesses
from model_executors.protocol import Decoding, Request

VOCAB = 5003


def sequences_of(prompt, first_row=1, **options):
    job = Job(Request(id=1, prompt=prompt, decoding=Decoding(max_tokens=99, **options)), 0, VOCAB)
    for row, sequence in enumerate(job.sequences, first_row):
        sequence.row = row
    return job.sequences


def by_definition(row, sequence):
    job, decoding, tokens, row = sequence.job, sequence.job.decoding, sequence.tokens.tolist(), row.clone()
    row[[token for token, _ in decoding.logit_bias]] += torch.tensor([bias for _, bias in decoding.logit_bias])
    seen = row[tokens]
    row[tokens] = torch.where(seen < 0, seen * decoding.repetition_penalty, seen / decoding.repetition_penalty)
    counted = torch.tensor(tokens[min(decoding.prompt_ignore_length, job.prompt_len) :], dtype=torch.int64)
    times = torch.bincount(counted, minlength=VOCAB)
    row = row - decoding.presence_penalty * (times > 0) - decoding.frequency_penalty * times
    for words in decoding.bad_sequences:
        if tuple(tokens[len(tokens) + 1 - len(words) :]) == words[:-1]:
            row[words[-1]] = -torch.inf
    return row


def assert_edits(editor, sequences, device):
    logits = torch.randn(len(sequences), VOCAB)
    editor.begin_step(sequences)
    edited, errors = editor.edit(logits.to(device), sequences)
    assert not errors
    torch.testing.assert_close(edited.cpu(), torch.stack(list(map(by_definition, logits, sequences))))


def test_edits_follow_sequences_through_forks_moves_and_drafts(device):
    chance, some = random.Random(0), [0, 1, 2, 4096, VOCAB - 1]
    editor = Editor(Counts(12, VOCAB, torch.device(device)), {})
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.2}
    bans = tuple(tuple(chance.choices(some, k=chance.randint(2, 5))) for _ in range(40))
    every_bias = tuple((token, chance.random()) for token in range(VOCAB))
    running = [
        *sequences_of(chance.choices(some, k=9), 1, n=3, prompt_ignore_length=7, **penalties),
        *sequences_of(chance.choices(some, k=9), 4, logit_bias=every_bias, bad_sequences=bans, **penalties),
        *sequences_of([7], 5, logit_bias=((1, 2.0), (VOCAB - 1, -1.0)), bad_sequences=((3,), *bans)),
    ]
    for _ in range(40):
        drawing = [sequence for sequence in running if chance.random() < 0.8]
        drafted = [guess for each in drawing[:1] for guess in guesses(each, array("i", chance.choices(some, k=3)))]
        if drawing:
            assert_edits(editor, drawing + drafted, device)
        free_row = chance.choice(sorted(set(range(1, 13)) - {sequence.row for sequence in running}))
        running[chance.randrange(3)] = child = chance.choice(running[:3]).branch()
        child.row = free_row
        for sequence in running:
            sequence.tokens.append(chance.choice(some))


def test_a_step_uploads_no_history(monkeypatch):
    sizes, upload = [], counts_module.upload
    monkeypatch.setattr(counts_module, "upload", lambda *given: sizes.append(np.size(given[0])) or upload(*given))
    editor = Editor(Counts(4, VOCAB, torch.device("cpu")), {})
    sequences = sequences_of(list(range(3000)), n=4, frequency_penalty=1.0)
    assert_edits(editor, sequences, "cpu")
    assert 3000 <= sum(sizes) < 3100
    for sequence in sequences:
        sequence.tokens.append(9)
    assert_edits(editor, sequences, "cpu")
    assert sum(sizes) < 3200


def test_a_token_can_occur_more_often_than_sixteen_bits_count(device):
    editor = Editor(Counts(1, VOCAB, torch.device(device)), {})
    [sequence] = sequences_of([3] * 5000, frequency_penalty=2**-10)
    for _ in range(7):
        assert_edits(editor, [sequence], device)
        sequence.tokens.extend([3] * 5000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab", [50257, 128256])
def test_top_k_and_log_probabilities_by_blocks_are_exact(device, vocab, dtype):
    torch.manual_seed(0)
    logits = (4 * torch.randn(5, vocab)).to(device, dtype)
    logits[1, -3:], logits[2, 300:], logits[3, 640:660] = 30, -torch.inf, 30
    exact = logits.double().log_softmax(1).cpu()
    for k in (0, 1, 5, 98, 300):
        values, ids = top_k(logits, k)
        assert torch.equal(values, logits.topk(k).values)
        assert torch.equal(values, logits.gather(1, ids))
        assert all(len(set(row)) == k for row in ids.tolist())
    logprobs = Logprobs(logits, torch.full((5, 1), 7, device=device), 5)
    if logits.is_cuda:
        torch.cuda.synchronize()
    for row in range(5):
        entry = logprobs.entry(row, 0, 7, 5)
        assert entry.logprob == pytest.approx(exact[row, 7].item(), abs=1e-5)
        assert entry.top_logprobs == pytest.approx(exact[row].topk(5).values.tolist(), abs=1e-5)
        assert entry.top_logprobs == pytest.approx(exact[row, entry.top_ids].tolist(), abs=1e-5)


def test_followers_are_those_of_a_plain_search():
    chance = random.Random(0)
    for _ in range(500):
        # The bytes of these also match between two tokens.
        tokens, length = chance.choices([0, 1, 256, 257], k=chance.randint(1, 20)), chance.randint(0, 4)
        tail = tokens[max(0, len(tokens) - length) :]
        expected = [end for end in range(length, len(tokens)) if tokens[end - length : end] == tail]
        assert followers(array("i", tokens), length).tolist() == expected


@pytest.mark.parametrize(("generated", "age"), [([], 0), ([1, 1], 2), ([4], 0), ([4, 1, 4, 1, 1, 1], 3)])
def test_top_p_decays_from_the_last_generated_reset(generated, age):
    [sequence] = sequences_of([4, 1], top_p=0.8, top_p_decay=0.5, top_p_reset_id=4)
    sequence.tokens.extend(generated)
    assert _decayed_top_p(sequence) == 0.8 * 0.5**age
