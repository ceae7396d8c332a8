"""Pearson's test in torch, so that tests of sampling also run on a GPU host without scipy."""

import torch


def p_value(counts, expected):
    counts, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (counts, expected))
    torch.testing.assert_close(counts.sum(), expected.sum())
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(statistic.new_tensor(len(counts) - 1) / 2, statistic / 2).item()
