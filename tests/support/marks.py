"""Which cases of a long list `make test` runs."""

import pytest


def quick(cases, *chosen):
    """All `cases` as parameters, of which all but the chosen ones are slow."""
    assert set(chosen) <= set(cases)
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.slow) for case in cases]
