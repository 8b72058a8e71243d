"""The specification of the dense executor, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import jacrev, vmap

from .executor import DenseProgram
from .instructions import ABSENT, Instruction


def evaluate(program: DenseProgram, x: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Every register, for ``x`` of shape ``(..., m)``."""
    registers: list[Any] = [x]
    for instruction in program.instructions:
        sources = [registers[source] for source in instruction.sources]
        weights = [None if at == ABSENT else tensors[at] for at in instruction.tensors]
        fixed = instruction.op == "fixed"
        registers.append(weights[0] if fixed else _apply(instruction, sources, weights))
    return registers


def _apply(instruction: Instruction, sources: list[Tensor], weights: list[Tensor | None]) -> Tensor:
    def vector(slot: int, absent: float = 0.0) -> Tensor:
        weight = weights[slot]
        return torch.tensor(absent, dtype=a.dtype) if weight is None else weight.flatten()

    a, b, scalars = sources[0], sources[-1], instruction.scalars
    match instruction.op:
        case "linear":
            return a @ vector(0).view(instruction.size, -1).T + vector(1)
        case "affine":
            return a * vector(0, 1.0) * scalars[0] + vector(1) * scalars[1] + scalars[2]
        case "batch_norm":
            return (a - vector(0)) / (vector(1) + scalars[0]).sqrt() * vector(2, 1.0) + vector(3)
        case "add":
            return a + scalars[0] * b
        case "sum":
            return scalars[0] * a.sum(-1, keepdim=True)
        case "max":
            return a.detach().amax(-1, keepdim=True)
        case "gather":
            return a[..., list(instruction.index)]
        case "concat":
            return torch.cat(sources, -1)
        case "gelu_tanh":
            return F.gelu(a, approximate="tanh")
    return getattr(torch.ops.aten, instruction.op)(*sources, *scalars)


def terms(
    program: DenseProgram, x: Tensor, tensors: Sequence[Tensor], scale: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """What ``program.run`` returns at order 2, by nested reverse mode in float64."""
    wide = [tensor.detach().double() for tensor in tensors]
    per_sample = {one.tensors[0] for one in program.instructions if one.op == "fixed"}
    axes = 0, [0 if position in per_sample else None for position in range(len(wide))]

    def function(sample: Tensor, tensors: list[Tensor]) -> Tensor:
        return evaluate(program, sample, tensors)[-1]

    seeds = torch.ones(program.in_features).double() if scale is None else scale.double()
    jacobian = vmap(jacrev(function), axes)(x.double(), wide) * seeds
    hessian = vmap(jacrev(jacrev(function)), axes)(x.double(), wide) * seeds * seeds[:, None]
    rows = hessian.flatten(2)
    return jacobian @ jacobian.mT, rows @ rows.mT, hessian.diagonal(dim1=2, dim2=3).sum(2)
