"""Independent trials trained side by side, as batched matrix products.

A step of one small network is mostly overhead. A stack pays it once for ``T`` trials, and gives
each trial's optimiser one flat tensor in place of dozens.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...training import Batches, Learner, Plateau, train
from .networks import ResidualBlock, ResidualNetwork
from .protocol import PaperSettings


class TrialStack(nn.Module):
    """The networks of ``T`` trials, which all have the same shapes.

    The networks stay usable on their own: their parameters and running statistics become views
    of the stack's. They must already be on their device.

    Args:
        trials: for each trial, its networks (the mean's, and perhaps the covariance's).
    """

    def __init__(self, trials: Sequence[Sequence[ResidualNetwork]]) -> None:
        super().__init__()
        members = [[p for network in trial for p in network.parameters()] for trial in trials]
        self._networks = tuple(trials[0])
        layout = members[0]
        #: ``(T, weights)``: a row for each trial's optimiser.
        self.flat = torch.stack([nn.utils.parameters_to_vector(m).detach() for m in members])
        for row, member in zip(self.flat, members, strict=True):
            nn.utils.vector_to_parameters(row, member)
        #: The same shape. Each backward pass overwrites it.
        self.gradients = torch.zeros_like(self.flat)
        self.layers = nn.ParameterList(_by_layer(self.flat, layout))
        for layer, place in zip(self.layers, _by_layer(self.gradients, layout), strict=True):
            layer.register_post_accumulate_grad_hook(partial(_move_gradient, place))
        self._stacked: dict[Tensor, Tensor] = dict(zip(layout, self.layers, strict=True))
        norms = [
            [m for network in trial for m in network.modules() if isinstance(m, nn.BatchNorm1d)]
            for trial in trials
        ]
        self._statistics = {
            same[0]: (_join(same, "running_mean"), _join(same, "running_var"))
            for same in zip(*norms, strict=True)
        }

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each network's output ``(T, B, out_features)`` for ``x`` ``(T, B, m)``."""
        stacked, B = self._stacked, x.shape[1]

        # Activations are (T, width, B): weight gradients then come out in the weights' own
        # layout, and batch normalisation sees T * width channels without a copy.
        def linear(layer: nn.Linear, h: Tensor) -> Tensor:
            return torch.baddbmm(stacked[layer.bias], stacked[layer.weight], h)

        def normalise(layer: nn.BatchNorm1d, h: Tensor) -> Tensor:
            assert layer.momentum is not None
            return F.batch_norm(
                h.view(1, -1, B),
                *self._statistics[layer],
                stacked[layer.weight].flatten(),
                stacked[layer.bias].flatten(),
                self.training,
                layer.momentum,
                layer.eps,
            ).view(h.shape)

        outputs = []
        for network in self._networks:
            activation = network.activation
            z = linear(network.stem, x.mT)
            h = z + activation(z)
            for block in cast(Iterable[ResidualBlock], network.blocks):
                z = linear(block.second, activation(linear(block.first, h)))
                h = h + activation(normalise(block.norm, z))
            outputs.append(linear(network.output, h).mT)
        return outputs


def _by_layer(flat: Tensor, layout: Sequence[Tensor]) -> list[Tensor]:
    """Views ``(T, rows, columns)`` of each parameter, in which a vector is one column."""
    pieces = flat.split([parameter.numel() for parameter in layout], dim=1)
    return [piece.view(len(flat), len(p), -1) for p, piece in zip(layout, pieces, strict=True)]


def _move_gradient(place: Tensor, layer: Tensor) -> None:
    """Free each gradient at once. Faulting in fresh memory for all took a third of a CPU step."""
    assert layer.grad is not None
    place.copy_(layer.grad)
    layer.grad = None


def _join(modules: Sequence[nn.Module], buffer: str) -> Tensor:
    """Concatenate a buffer of several modules, and leave each a view of its part."""
    joined = torch.stack([module.get_buffer(buffer) for module in modules])
    for module, row in zip(modules, joined, strict=True):
        setattr(module, buffer, row)
    return joined.flatten()


class _Optimizers:
    """A fused AdamW and a schedule for each trial, stepped as one optimiser."""

    def __init__(self, stack: TrialStack, lr: float) -> None:
        rows = stack.flat.unbind()
        for row, gradient in zip(rows, stack.gradients, strict=True):
            row.grad = gradient
        # On a GPU the rate is a tensor, so that a captured step sees the schedule change it.
        self._optimizers = [
            torch.optim.AdamW(
                [row],
                lr=torch.tensor(lr, device=row.device) if row.is_cuda else lr,
                fused=True,
                capturable=row.is_cuda,
            )
            for row in rows
        ]
        self.schedules = [
            torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **asdict(Plateau()))
            for optimizer in self._optimizers
        ]

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()


def train_stack(
    stack: TrialStack,
    loss: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    settings: PaperSettings,
    cuda_graph: bool = True,
    advance: Callable[[float], object] = lambda fraction: None,
) -> list[list[float]]:
    """Train each trial with its own optimiser and schedule. One that diverges harms no other.

    Args:
        loss: maps a batch, ``(T, B, m)`` and ``(T, B, n)``, to each trial's loss, ``(T,)``.
        x, y: ``(T, rows, m)`` and ``(T, rows, n)``.
        advance: called after each epoch with its share of the work.
    Returns:
        Each trial's loss per row in every epoch, up to the first in which it was not finite.
    """
    totals = torch.zeros(len(x), dtype=torch.float64, device=x.device)
    histories: list[list[float]] = [[] for _ in x]

    def total_loss(x: Tensor, y: Tensor) -> Tensor:
        losses = loss(x.transpose(0, 1), y.transpose(0, 1))
        totals.add_(losses.detach())
        return losses.nan_to_num(0.0, 0.0, 0.0).sum()

    optimizers = _Optimizers(stack, settings.lr)
    learner = Learner(stack, total_loss, optimizer=optimizers, cuda_graph=cuda_graph)
    rows = x.transpose(0, 1), y.transpose(0, 1)
    batches = Batches(*rows, batch_size=settings.batch_size, seed=settings.seed)
    for done in range(settings.epochs):
        totals.zero_()
        train([learner], batches, done + 1)
        means = (totals / x.shape[1]).tolist()
        for history, schedule, mean in zip(histories, optimizers.schedules, means, strict=True):
            if len(history) == done and math.isfinite(mean):
                history.append(mean)
                schedule.step(mean)
        advance(1 / settings.epochs)
        if all(len(history) <= done for history in histories):
            break
        if learner.record.diverged:
            raise RuntimeError(f"A stack of trials failed as a whole in {learner.record.diverged}")
    return histories
