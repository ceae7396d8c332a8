"""GPTQ (Frantar et al., 2022) for one matrix: columns are rounded in turn, and the later ones make up for the error.

Scales are fixed first, for groups of neighbouring columns, so the order of rounding leaves no trace in the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_TOP = 15
# Columns whose errors reach the later ones in one product.
_BLOCK = 128
# Shares of a group's range among which its own is chosen.
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
_DAMPING = 0.01
# With as many tokens as this times its columns, a Hessian's correlations count half.
_HALF_TRUST = 0.5


class Rounded(NamedTuple):
    codes: Tensor  # [out, in] in bytes
    steps: Tensor  # [out, groups] in float16
    zeros: Tensor  # [out, groups] in bytes


class Hessian:
    """Of the squared error in the outputs of any matrix that reads these inputs."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._sum, self._tokens = torch.zeros(columns, columns, device=device), 0

    def add(self, x: Tensor) -> "Hessian":
        x = x.float()
        self._sum.addmm_(x.T, x)
        self._tokens += len(x)
        return self

    @property
    def finite(self) -> bool:
        return bool(self._sum.diagonal().isfinite().all())

    def factored(self) -> "Factors":
        """Few tokens show correlations that are chance, so these are shrunk. With none, rounding is to the nearest."""
        energy = self._sum.diagonal()
        mean = energy.mean().clamp(min=torch.finfo(torch.float32).tiny)
        energy = energy / mean + _DAMPING
        order = energy.argsort(descending=True, stable=True)
        # Reversed, the Cholesky factor's inverse is the upper factor of the inverse.
        backwards = order.flip(0)
        matrix = self._sum[backwards[:, None], backwards].div_(mean)
        matrix *= min(self._tokens / (self._tokens + _HALF_TRUST * len(order)), 1 - _DAMPING)
        matrix.diagonal().copy_(energy[backwards])
        identity = torch.eye(len(order), device=order.device)
        inverse = torch.linalg.solve_triangular(torch.linalg.cholesky(matrix), identity, upper=False)
        return Factors(energy, order, inverse.flip(0, 1))


class Factors(NamedTuple):
    energy: Tensor  # of each input
    order: Tensor  # the inputs with most energy come first, while many others can still make up for them
    upper: Tensor  # in that order: the Cholesky factor of the Hessian's inverse


def round_matrix(weight: Tensor, factors: Factors, group: int) -> Rounded:
    weight = weight.to(factors.upper.device).float()
    steps, zeros = _grid(weight, factors.energy, group)
    groups, upper = (factors.order // group).tolist(), factors.upper
    # Transposed, so that a column is contiguous.
    rest, step, zero = weight.T[factors.order], steps.float().T.contiguous(), zeros.T.contiguous()
    codes = torch.empty_like(rest, dtype=torch.uint8)
    for start in range(0, len(rest), _BLOCK):
        end = min(start + _BLOCK, len(rest))
        for column in range(start, end):
            values, own = rest[column], groups[column]
            codes[column] = code = torch.addcdiv(zero[own], values, step[own]).round_().clamp_(0, _TOP)
            # The column's place now holds its error.
            values.addcmul_(code.sub_(zero[own]), step[own], value=-1).div_(upper[column, column])
            rest[column + 1 : end].addr_(upper[column, column + 1 : end], values, alpha=-1)
        rest[end:].addmm_(upper[start:end, end:].T, rest[start:end], alpha=-1)
    return Rounded(codes[factors.order.argsort()].T.cpu(), steps.cpu(), zeros.to(torch.uint8).cpu())


def _grid(weight: Tensor, energy: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Each group's step and zero point: those that round it best, counting each column by its input's energy."""
    padding = 0, -weight.shape[1] % group
    groups = functional.pad(weight, padding).unflatten(1, (-1, group))
    counts = functional.pad(energy, padding).view(-1, group)
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    steps, zeros, errors = [], [], []
    for shrink in _SHRINKS:
        step = (shrink * (high - low) / _TOP).clamp_(min=2**-24).half().float()
        zero = (-shrink * low / step).round_().clamp_(0, _TOP)
        nearest = (groups / step).add_(zero).round_().clamp_(0, _TOP).sub_(zero).mul_(step)
        errors.append(nearest.sub_(groups).square_().mul_(counts).sum(2))
        steps.append(step)
        zeros.append(zero)
    best = torch.stack(errors, 2).argmin(2, keepdim=True)
    return torch.cat(steps, 2).gather(2, best)[..., 0].half(), torch.cat(zeros, 2).gather(2, best)[..., 0]
