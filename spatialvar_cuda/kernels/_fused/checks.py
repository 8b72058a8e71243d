"""The doctor's checks of the fused executor, on a small residual network with a gate."""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import jacrev, vmap

from .._backend import Backend
from .._check import Check
from .launch import launch
from .packing import StepList
from .schedule import best_schedule
from .steps import Network


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    if device.type != "cpu":
        return
    m, width, n = 5, 19, 7
    generator = torch.Generator().manual_seed(0)
    shapes = [(35, m), (width, m), (width,), (width, width), (n, width)]
    x, first, bias, second, last = (
        torch.randn(shape, generator=generator, dtype=dtype) / 2 for shape in shapes
    )

    def model(sample: Tensor) -> Tensor:
        hidden = F.elu(first.double() @ sample + bias)
        hidden = hidden + F.gelu(second.double() @ hidden * bias)
        return last.double() @ (hidden * hidden.mean())

    net = Network(m, dtype)
    hidden = net.activate(net.linear(net.input, width, first, bias), "elu", 1, 1, 1)
    branch = net.activate(net.scale(net.linear(hidden, width, second), bias), "gelu")
    hidden = net.add(hidden, branch)
    net.finish(net.linear(net.multiply(hidden, net.sum(hidden, 1 / width)), n, last))

    def run(strategy: str, batch: int, backend: Backend) -> Sequence[Tensor]:
        if backend == "torch":
            jacobian = vmap(jacrev(model))(x[:batch].double())
            hessian = vmap(jacrev(jacrev(model)))(x[:batch].double())
            rows = hessian.flatten(2)
            return jacobian @ jacobian.mT, rows @ rows.mT, torch.einsum("bipp->bi", hessian)
        schedule = best_schedule(StepList(net, strategy, 2), batch, torch.get_num_threads())
        terms = launch(schedule, x[:batch], net.operands, trace=True)
        return [term for term in terms if term is not None]

    for strategy in ("jets", "sweep"):
        for batch in (1, len(x)):
            yield Check(f"fused {strategy}, B={batch}", functools.partial(run, strategy, batch))
