"""What a verified artifact computed for a few prompts. Each load replays it, so it is kept beside the manifest."""

import msgspec


class Probe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An input that is run only for its logits."""

    prompt: list[int]
    source: list[int] | None = None
    # For a decoder without its encoder: so many made-up rows stand in for the encoder's output.
    feature_rows: int = 0
    # For a pair of texts that is pooled: where its tokens of the second type begin, if it has any.
    second_start: int = 0


class Position(msgspec.Struct, frozen=True, array_like=True):
    """One greedy token's logits."""

    # The likeliest first.
    top_ids: list[int]
    # Less the mean over the vocabulary.
    top_logits: list[float]
    # The standard deviation over the vocabulary.
    spread: float


class Run(msgspec.Struct, frozen=True):
    probe: Probe
    positions: list[Position]


class LoadSample(msgspec.Struct, frozen=True, kw_only=True):
    runs: list[Run]
    # The most that logits may differ, in units of their spread.
    tolerance: float
    # Empty, unless other backends or devices rightly compute something else.
    only_for: str = ""
