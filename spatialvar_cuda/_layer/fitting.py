"""Trains a head on cached terms.

A copy of the head trains without each fold, all in step. Their pooled likelihood on the held-out
rows says when to stop, and their distances there say how much a head flatters its own rows. One
more copy then trains on every row for as many epochs, and its Σ is corrected by that much.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor, nn

from .._common.progress import ProgressBar
from .._distributions.gaussian import Gaussian
from .._distributions.student import StudentT
from .._heads.expansion import Expansion
from .._heads.learned import _LearnedHead
from ..kernels._gaussian.twin import LOG_2PI
from ..training import Batches, Learner, train
from .folds import spread_rows
from .sizing import Distances, optimism, pool, right_size

Predict = Callable[[nn.Module, Tensor | None, Expansion, Tensor | None], Gaussian | StudentT]

START_ROWS = 8192
# Further folds are not trained once this many rows validate.
_VALIDATION_ROWS = 16384
_NUMBERS_AT_ONCE = 2**20
_STEPS_PER_EPOCH = 8
_BATCH_SIZES = (32, 512)
_AVERAGED_EPOCHS = 2
_WEIGHT_DECAY = 0.01
_CLIP_NORM = 5.0
# The rate of the weights that turn Σ, relative to those that size it. They overfit sooner.
_TURNING_RATE = 0.25
# Adam's steps, rate and rows for the few numbers that all rows share.
_SETTLE_STEPS, _SETTLE_RATE, _SETTLE_ROWS = 30, 0.25, 512


@dataclass(frozen=True)
class Schedule:
    """The arguments of ``SpatialVariance.fit`` that concern training."""

    max_epochs: int
    patience: int
    learning_rate: float
    seed: int
    progress: bool

    def __post_init__(self) -> None:
        for name, least in (("max_epochs", 0), ("patience", 1), ("seed", 0)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"{name} must be an integer, {least} or more, got {value!r}.")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate!r}.")


class Trainee(nn.Module):
    """A copy of all that ``fit`` trains."""

    def __init__(self, head: nn.Module, tail: nn.Parameter | None) -> None:
        super().__init__()
        self.head, self.tail = copy.deepcopy(head), copy.deepcopy(tail)
        # Adam's moments underflow in half precision. A head of one's own may need its dtype.
        for parameter in self.parameters(recurse=isinstance(head, _LearnedHead)):
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))


def check_trains_alone(head: nn.Module, tail: Tensor | None, models: dict[str, object]) -> None:
    trained = {id(p) for p in head.parameters() if p.requires_grad}
    if not trained and (tail is None or not tail.requires_grad):
        raise ValueError(
            f"The head, a {type(head).__name__}, has no parameter that requires a gradient, so "
            "there is nothing to fit. The layer need not be frozen for fit."
        )
    for name, model in models.items():
        if isinstance(model, nn.Module) and trained & set(map(id, model.parameters())):
            raise ValueError(
                f"fit must leave the {name} alone, but the head shares parameters with it. "
                "Return what the head needs among the model's extras."
            )


def fit_head(
    predict: Predict,
    head: nn.Module,
    tail: nn.Parameter | None,
    cache: Expansion,
    y: Tensor,
    folds: Tensor,
    schedule: Schedule,
) -> tuple[Trainee, float]:
    """A trained copy of ``head`` and ``tail``, and the factor that its Σ needs on new rows."""
    job = _Job(predict, cache, y, schedule)
    earlier = folds.bincount().cumsum(0)[:-1]
    folds = folds.to(y.device)
    held = [folds == fold for fold in range(1 + int((earlier < _VALIDATION_ROWS).sum()))]
    trainees = [job.start(Trainee(head, tail), out) for out in held]
    epochs = job.cross_validate(trainees, held)
    nothing = torch.zeros_like(held[0])
    final = job.start(Trainee(head, tail), nothing)
    job.refit(final, epochs)
    pairs = list(zip(trainees, held, strict=True))
    gap = optimism(
        [job.distances(each, job.sample(~out)) for each, out in pairs],
        [job.distances(each, job.sample(out)) for each, out in pairs],
    )
    return final, gap * right_size([job.distances(final, job.sample(~nothing))])


class _Job:
    """The rows of one fit. ``out`` ``(B,)`` is True for the rows that a trainee must not see."""

    def __init__(self, predict: Predict, cache: Expansion, y: Tensor, schedule: Schedule) -> None:
        self.predict, self.cache, self.y, self.schedule = predict, cache, y, schedule
        count, n = y.shape
        self.chunk = max(1, _NUMBERS_AT_ONCE // max(n * n, cache.point.shape[1], 64))
        size = min(max(count // _STEPS_PER_EPOCH, _BATCH_SIZES[0]), _BATCH_SIZES[1])
        rows = torch.arange(count, device=y.device)
        self.batches = Batches(rows, batch_size=size, seed=schedule.seed)

    def start(self, trainee: Trainee, out: Tensor) -> Trainee:
        initialize = getattr(trainee.head, "initialize", None)
        if initialize is not None:
            # A target that only the held-out rows have must still get a scale.
            seen = ~self.y.isnan()
            usable = seen & (~out[:, None] | ~(seen & ~out[:, None]).any(0))
            rows = usable.any(1).nonzero().flatten()
            rows = rows[spread_rows(len(rows), START_ROWS).to(rows.device)]
            # So must one that is too rare for the sample to have it.
            lacking = usable[:, ~usable[rows].any(0)].any(1).nonzero().flatten()
            rows = torch.cat((rows, lacking[:START_ROWS]))
            initialize(self.cache[rows], self.y[rows].masked_fill(~usable[rows], math.nan))
        if isinstance(trainee.head, _LearnedHead):
            trainee.head.follows.zero_()  # The model is fixed, so the start has the right sizes.
            if trainee.head.last.bias.requires_grad:
                self._settle(trainee, trainee.head, out)
        return trainee.eval()

    def _settle(self, trainee: Trainee, head: _LearnedHead, out: Tensor) -> None:
        """Fit what all rows share: each scale, each term's weight and df.

        Otherwise the network overfits, and is stopped, before a useless term has been turned down.
        """
        bias, tail, typical = head.last.bias, trainee.tail, self._typical(trainee)
        shared = [bias] if tail is None or not tail.requires_grad else [bias, tail]
        free = torch.zeros_like(bias)
        free[head._log_sizes()] = 1.0
        optimizer = torch.optim.Adam(shared, _SETTLE_RATE, betas=(0.8, 0.9))
        rows = (~out).nonzero().flatten()
        rows = rows[spread_rows(len(rows), _SETTLE_STEPS * _SETTLE_ROWS).to(rows.device)]
        batches = rows.tensor_split(math.ceil(len(rows) / _SETTLE_ROWS))
        for step in range(_SETTLE_STEPS):
            some = batches[step % len(batches)]
            with torch.enable_grad():
                loss = self._nll(trainee, self.cache[some], self.y[some], typical).mean()
                gradients = torch.autograd.grad(loss, shared)
            for parameter, gradient in zip(shared, gradients, strict=True):
                parameter.grad = gradient * free if parameter is bias else gradient
            optimizer.param_groups[0]["lr"] = _SETTLE_RATE * (1 - step / _SETTLE_STEPS)
            optimizer.step()

    def cross_validate(self, trainees: list[Trainee], held: list[Tensor]) -> int:
        """Leave the trainees at their best epoch, and return its number."""
        pairs, typical = list(zip(trainees, held, strict=True)), self._typical(trainees[0])
        checks = [(each, self.sample(out)) for each, out in pairs]

        def loss(rows: Tensor) -> Tensor:
            cache, y = self.cache[rows], self.y[rows]
            losses = [
                self._nll(each, cache, y.masked_fill(out[rows, None], math.nan), typical)
                for each, out in pairs
            ]
            return torch.stack(losses).mean()

        def validate() -> Tensor:
            # Σ will be resized, so an epoch is judged at its right size.
            size = right_size([self.distances(each, rows) for each, rows in checks])
            losses = [
                self._nll(each, self.cache[rows], self.y[rows], typical, typical.new_full((), size))
                for each, some in checks
                for rows in some.split(self.chunk)
            ]
            return torch.cat(losses).double().mean()

        learner = self._learner(nn.ModuleList(trainees), loss, validate)
        record, most = learner.record, self.schedule.max_epochs
        with ProgressBar("validating", most, self.schedule.progress) as bar:

            def show(epoch: int) -> None:
                bar.show(epoch, f"epochs, held-out NLL {record.best_score:.3f}")

            train([learner], self.batches, most, on_epoch=show)
        if record.diverged is not None:
            warnings.warn(
                f"fit broke down in {record.diverged}. It keeps the best epoch before that. Try a "
                "lower learning_rate.",
                RuntimeWarning,
                stacklevel=6,
            )
        return len(record.scores) - record.stale_epochs

    def refit(self, trainee: Trainee, epochs: int) -> None:
        typical = self._typical(trainee)

        def loss(rows: Tensor) -> Tensor:
            return self._nll(trainee, self.cache[rows], self.y[rows], typical).mean()

        learner = self._learner(trainee, loss, None)
        with ProgressBar("fitting", epochs, self.schedule.progress and epochs > 0) as bar:
            train([learner], self.batches, epochs, on_epoch=lambda done: bar.show(done, "epochs"))
        if learner.record.diverged is not None:
            raise RuntimeError(
                f"fit broke down in {learner.record.diverged}. Try a lower learning_rate."
            )

    def sample(self, flags: Tensor) -> Tensor:
        """The indices of the flagged rows, or of enough of them to judge by."""
        rows = flags.nonzero().flatten()
        return rows[spread_rows(len(rows), _VALIDATION_ROWS).to(rows.device)]

    def distances(self, trainee: Trainee, rows: Tensor) -> Distances:
        chunks = []
        for some in rows.split(self.chunk):
            dist, y = self.predict(trainee.head, trainee.tail, self.cache[some], None), self.y[some]
            df = dist._df if isinstance(dist, StudentT) else None
            chunks.append(Distances(dist.mahalanobis(y).double().square(), (y == y).sum(1), df))
        return pool(chunks)

    def _typical(self, trainee: Trainee) -> Tensor:
        """Each target's share of a typical row's loss at the start. It follows the units."""
        rows = spread_rows(len(self.y), self.chunk).to(self.y.device)
        dist = self.predict(trainee.head, trainee.tail, self.cache[rows], None)
        variance = dist.covariance_float64.diagonal(dim1=1, dim2=2).nanmedian(0).values
        return (variance.log() + LOG_2PI + 1) / 2

    def _nll(
        self,
        trainee: Trainee,
        cache: Expansion,
        y: Tensor,
        typical: Tensor,
        size: Tensor | None = None,
    ) -> Tensor:
        """``(B,)``. Far above a typical row's it grows as log log, so an outlier's pull fades."""
        nll = -self.predict(trainee.head, trainee.tail, cache, size).log_prob(y)
        width = 2.0 * (y.shape[1] + 10)
        bend = (typical * (y == y)).sum(1) + width
        return torch.minimum(nll, bend) + width * ((nll - bend).relu() / width).log1p().log1p()

    def _learner(
        self,
        module: nn.Module,
        loss: Callable[[Tensor], Tensor],
        validate: Callable[[], Tensor] | None,
    ) -> Learner:
        return Learner(
            module,
            loss,
            optimizer=_Optimizer(module, self.schedule.learning_rate),
            validate=validate,
            patience=None if validate is None else self.schedule.patience,
            clip_norm=_CLIP_NORM,
            average=_AVERAGED_EPOCHS * len(self.batches),
        )


class _Optimizer:
    """AdamW, with shorter steps for the weights by which a built-in head's correlations vary."""

    def __init__(self, module: nn.Module, rate: float) -> None:
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._adam = torch.optim.AdamW(trained, rate, weight_decay=_WEIGHT_DECAY, fused=True)
        self._slowed = []
        for head in module.modules():
            if isinstance(head, _LearnedHead):
                held_back = torch.full_like(head.last.weight[:, :1], 1 - _TURNING_RATE)
                held_back[head._log_sizes()] = 0.0
                self._slowed.append((head.last.weight, held_back))

    @torch.no_grad()
    def step(self) -> None:
        before = [weight.clone() for weight, _ in self._slowed]
        self._adam.step()
        for (weight, held_back), old in zip(self._slowed, before, strict=True):
            weight.lerp_(old, held_back)
