"""The doctor's checks of the dense executor, on a small residual network with a gate."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._backend import Backend
from .._check import Check
from . import twin as _dense_twin
from .executor import DenseProgram, Instruction


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    if device.type != "cpu":
        return
    m, width, n = 5, 19, 7
    program = DenseProgram(
        m,
        [
            Instruction("linear", width, (0,), (0, 1)),
            Instruction("elu", width, (1,)),
            Instruction("linear", width, (2,), (2,)),
            Instruction("affine", width, (3,), (1,)),
            Instruction("gelu", width, (4,)),
            Instruction("add", width, (2, 5)),
            Instruction("sum", 1, (6,), scalars=(1 / width,)),
            Instruction("mul", width, (6, 7)),
            Instruction("linear", n, (8,), (3,)),
        ],
    )
    generator = torch.Generator().manual_seed(0)
    shapes = [(35, m), (width, m), (width,), (width, width), (n, width)]
    x, *tensors = (torch.randn(shape, generator=generator, dtype=dtype) / 2 for shape in shapes)

    def run(strategy: str, batch: int, backend: Backend) -> Sequence[Tensor]:
        if backend == "torch":
            return _dense_twin.terms(program, x[:batch], tensors)
        terms = program.run(x[:batch], tensors, strategy, 2, trace=True)
        return [term for term in terms if term is not None]

    for strategy in ("jets", "sweep"):
        for batch in (1, len(x)):
            yield Check(f"dense {strategy}, B={batch}", functools.partial(run, strategy, batch))
