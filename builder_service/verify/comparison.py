"""How far an artifact's logits are from the reference's, and how far they may be.

No fixed tolerance suits all models: rounding moves GPT-2's logits many times more than Llama's. So the unit is
the reference's own error in bfloat16 on the same tokens, called the noise here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch

from builder_service.verify.reference import Reference
from builder_service.verify.samples import HardPart, Sample
from model_executors import BACKENDS
from service_core.errors import FailedPrecondition
from service_core.options.build import Dtype

# In units of noise. A right conversion gives about 1, 1/8 and 1/10,000.
_ALLOWED: dict[Dtype, float] = {"bfloat16": 2.5, "float16": 1.0, "float32": 0.01}
# Keeps a model that bfloat16 happens to compute exactly from having no tolerance at all.
_LEAST_NOISE = 1e-4
_PHASES = ("prefill", "cached decoding", *get_args(HardPart))


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Each tensor has one value for each position."""

    # The root mean square over the vocabulary, apart from a shift of the whole row, which changes nothing.
    error: torch.Tensor
    noise: torch.Tensor
    max_error: torch.Tensor
    divergence: torch.Tensor
    agrees: torch.Tensor
    # Each is judged alone, or the others' positions would outvote a fault in one.
    phase: torch.Tensor

    @property
    def loss(self) -> float:
        """On the short prompts, which are natural text."""
        return self.divergence[self.phase <= _PHASES.index("cached decoding")].mean().item()

    def mismatch(self, backend: str, dtype: Dtype) -> str | None:
        """Why these logits cannot be the same model's in `dtype`; None if they can."""
        precision = BACKENDS[backend].float32_precision if dtype == "float32" else dtype
        for index, phase in enumerate(_PHASES):
            if not (chosen := self.phase == index).any():
                continue
            allowed = _ALLOWED[precision] * max(self.noise[chosen].median().item(), _LEAST_NOISE)
            # In 16 bits single positions are far off in any implementation, as when a router picks another expert.
            error = (self.error[chosen].max() if precision == "float32" else self.error[chosen].median()).item()
            if not error <= allowed:
                return f"in {phase} its logits differ by {error:.3g}, and {dtype} rounding explains {allowed:.3g}"
        return None


def compare(samples: Sequence[Sample], reference: Reference) -> Comparison:
    parts = [_measure(sample, reference) for sample in samples]
    return Comparison(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def _measure(sample: Sample, reference: Reference) -> dict[str, torch.Tensor]:
    if not len(sample.logits):
        raise FailedPrecondition("NO_LOGITS", "This engine gives no logits, so it cannot be compared.")
    expected, rounded = reference.logits(sample, torch.float32), reference.logits(sample, torch.bfloat16)
    # An executor may pad the vocabulary.
    actual = sample.logits[:, : expected.shape[1]]
    truth, ours = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    decoded = torch.arange(len(actual)) > len(actual) - len(sample.generated)
    return {
        "error": (actual - expected).std(-1),
        "noise": (rounded - expected).std(-1),
        "max_error": (actual - expected).abs().amax(-1),
        "divergence": (truth.exp() * (truth - ours)).sum(-1).clamp(min=0),
        "agrees": actual.argmax(-1) == expected.argmax(-1),
        "phase": torch.full_like(decoded, _PHASES.index(sample.hard_part), dtype=torch.long)
        if sample.hard_part
        else decoded.long(),
    }
