"""The Gaussian ops. ``check`` raises for a failed sample, which otherwise comes out as NaN."""

from torch import Tensor

from . import _gaussian_twin as twin
from ._gaussian_faults import first_row, is_traced, raise_fault
from ._gaussian_twin import Parts


def log_prob(mean: Tensor, target: Tensor, parts: Parts, backend: str, check: bool) -> Tensor:
    out = twin.log_prob(mean, target, parts)
    if check and not is_traced() and out.isnan().any():
        raise_fault(mean, target, parts, first_row(out.isnan()))
    return out


def conditional_errors(
    mean: Tensor, target: Tensor, parts: Parts, group_size: int, backend: str, check: bool
) -> Tensor:
    out = twin.conditional_errors(mean, target, parts, group_size)
    if check and out.isnan().any():
        log_prob(mean, target, parts, backend, check)
    return out


def condition(
    mean: Tensor, target: Tensor, parts: Parts, backend: str, check: bool
) -> tuple[Tensor, Tensor]:
    out = twin.condition(mean, target, parts)
    if check and not is_traced() and out[0].isnan().any():
        raise_fault(mean, target, parts, first_row(out[0].isnan()))
    return out
