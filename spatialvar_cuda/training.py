"""The training loop: several learners, each with its own optimiser, on the same batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

__all__ = ["Batches", "Learner", "Plateau", "Record", "train"]

_STATE_VERSION = 1
_EAGER_STEPS_BEFORE_CAPTURE = 3  # Lets the optimiser and the libraries allocate their state.

Weights = dict[str, Tensor]


class Batches:
    """Mini-batches of tensors that are already on their device.

    The order depends on ``(seed, epoch)`` alone, so a resumed run sees the batches that an
    unbroken one would. A single left-over row joins the batch before it, since batch
    normalisation cannot train on one row.

    Args:
        tensors: ``(N, ...)`` each. A batch is a tuple with the same rows of every tensor.
    """

    def __init__(self, *tensors: Tensor, batch_size: int, seed: int = 0) -> None:
        lengths = [len(tensor) for tensor in tensors]
        if len(set(lengths)) != 1 or lengths[0] == 0:
            raise ValueError(f"tensors must share one non-zero number of rows, got {lengths}.")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
        full, rest = divmod(lengths[0], batch_size)
        self._sizes = [batch_size] * full
        if rest == 1 and full:
            self._sizes[-1] += 1
        elif rest:
            self._sizes.append(rest)
        self._tensors = tensors
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        first = self._tensors[0]
        order = np.random.default_rng([self._seed, self._epoch]).permutation(len(first))
        rows = torch.from_numpy(order).to(first.device)
        # One gather per epoch; the batches themselves are views.
        return zip(*(tensor[rows].split(self._sizes) for tensor in self._tensors), strict=True)


@dataclass(frozen=True)
class Plateau:
    """Multiply the rate by ``factor`` after ``patience`` epochs without a better score."""

    factor: float = 0.25
    patience: int = 10
    min_lr: float = 1e-6


@dataclass
class Record:
    """What a learner has done so far.

    Attributes:
        losses: Mean training loss over the steps of each finished epoch.
        scores: The score after each finished epoch: ``validate()``, or else the loss.
        best_score: The lowest score that early stopping has seen, the start included.
        stale_epochs: Epochs since ``best_score``.
        diverged: Why training broke down, or ``None``.
    """

    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    best_score: float = math.inf
    stale_epochs: int = 0
    diverged: str | None = None


class Stepper(Protocol):
    """An optimiser. ``plateau`` and ``state_dict`` need one from ``torch.optim``."""

    def step(self) -> object: ...


class Learner:
    """A module with its loss, optimiser, schedule and stopping rule.

    Args:
        module: Holds the parameters, and is in train mode during steps.
        loss: Called as ``loss(*batch)``; returns a scalar. Autocast belongs in here.
        lr: The starting learning rate of a fused AdamW.
        weight_decay: Its decoupled decay. The default, 0, gives plain Adam.
        optimizer: Your own, in place of ``lr`` and ``weight_decay``.
        plateau: Lowers the rate when the score stalls.
        validate: Returns the epoch's score, lower being better. It runs in eval mode without
            gradients. Without it the score is the training loss.
        patience: Stop after this many epochs without a better score, and end on the best
            weights, which may be the starting ones. Needs ``validate``.
        clip_norm: Upper bound on the gradient's norm.
        average: Score, keep and end on a moving average of the parameters over about this many
            steps. It removes the optimiser's noise, as a falling rate would, with no schedule.
        cuda_graph: Replay the whole step as a CUDA graph, one per batch shape. The loss must
            then be free of host syncs. Has no effect on other devices.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., Tensor],
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: Stepper | None = None,
        plateau: Plateau | None = None,
        validate: Callable[[], Tensor | float] | None = None,
        patience: int | None = None,
        clip_norm: float | None = None,
        average: float | None = None,
        cuda_graph: bool = False,
    ) -> None:
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._parameters = list(self._trained.values())
        if not self._parameters:
            raise ValueError("module has no parameter that requires a gradient.")
        if patience is not None and validate is None:
            raise ValueError("patience needs validate, the score to stop on.")
        if average is not None and not average >= 1:
            raise ValueError(f"average must be at least 1 step, got {average}.")
        self.module = module
        self.record = Record()
        self.device = self._parameters[0].device
        capture = cuda_graph and self.device.type == "cuda"
        if optimizer is None and lr is not None:
            optimizer = torch.optim.AdamW(
                self._parameters, lr=lr, weight_decay=weight_decay, fused=True, capturable=capture
            )
        elif optimizer is None or lr is not None or weight_decay:
            raise TypeError("Pass either lr and weight_decay, or an optimizer that has its own.")
        self.optimizer = cast(torch.optim.Optimizer, optimizer)
        self._scheduler = plateau and torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizer, **asdict(plateau)
        )
        self._loss = loss
        self._validate = validate
        self._patience = patience
        self._clip_norm = clip_norm
        self._move_average = get_ema_multi_avg_fn(1 - 1 / average) if average else None
        self._averaged = {n: p.detach().clone() for n, p in self._trained.items() if average}
        self._graphs = _GraphedStep(self._update, self.device) if capture else None
        self._best_weights: dict[str, Tensor] | None = None
        self._step_losses: list[Tensor] = []
        self._start = {name: t.to("cpu", copy=True) for name, t in self._weights().items()}
        self._beside: list[Learner] = []  # all that `train` is training
        # Between calls of `train`, by name: the value that training had reached, and the result.
        self._set_aside: dict[str, tuple[Tensor, Tensor]] | None = None

    @property
    def active(self) -> bool:
        """Whether it has neither diverged nor stopped early."""
        stopped = self._patience is not None and self.record.stale_epochs >= self._patience
        return self.record.diverged is None and not stopped

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs, between epochs. ``torch.load(weights_only=True)`` reads it."""
        return {
            "version": _STATE_VERSION,
            "module": self.module.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "record": asdict(self.record),
            "best_weights": self._best_weights,
            "averaged": list(self._averaged.values()),
            "set_aside": self._set_aside,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from :meth:`state_dict` of a learner that was built the same way."""
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"state must have version {_STATE_VERSION}, got {state.get('version')}. "
                "A newer spatialvar_cuda may have written it."
            )
        self.module.load_state_dict(state["module"])
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        self.record = Record(**copy.deepcopy(state["record"]))
        self._best_weights, self._set_aside = state["best_weights"], state.get("set_aside")
        for ours, theirs in zip(self._averaged.values(), state["averaged"], strict=True):
            ours.copy_(theirs)
        if self._graphs:
            self._graphs.clear()

    def _update(self, *batch: Tensor) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._call(self._loss, *batch)
        loss.backward()
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm, foreach=True)
        self.optimizer.step()
        if self._move_average:
            self._move_average([*self._averaged.values()], [*self._parameters], 0)
        return loss.detach()

    def _begin_epoch(self) -> None:
        self._take_up_training()
        if self._patience is not None and self._best_weights is None:
            self._keep_if_best(self._score(math.inf))
        self.module.train()
        self._step_losses = []

    def _step(self, batch: Sequence[Tensor]) -> None:
        self._step_losses.append((self._graphs or self._update)(*batch))

    def _end_epoch(self) -> None:
        if not self._step_losses:
            raise RuntimeError("batches was empty. Pass an iterable that restarts on each epoch.")
        loss = _mean_over_ranks(torch.stack(self._step_losses).mean(), self.module)
        with self._holding(self._averaged):
            score = self._score(loss) if math.isfinite(loss) else loss
            if not math.isfinite(score):
                raise FloatingPointError(f"the loss became {score}")
            if self._patience is not None:
                self._keep_if_best(score)
        self.record.losses.append(loss)
        self.record.scores.append(score)
        if self._scheduler:
            rate = self.optimizer.param_groups[0]["lr"]
            self._scheduler.step(score)
            if self._graphs and rate != self.optimizer.param_groups[0]["lr"]:
                self._graphs.clear()  # A captured step holds its rate as a constant.

    def _score(self, loss: float) -> float:
        if self._validate is None:
            return loss
        self.module.eval()
        with torch.no_grad():
            value = self._call(self._validate)
        score = torch.as_tensor(value, dtype=torch.float64, device=self.device)
        if score.numel() != 1:
            raise ValueError(f"validate must return one number, got shape {tuple(score.shape)}.")
        return _mean_over_ranks(score, self.module)

    def _keep_if_best(self, score: float) -> None:
        self.record.stale_epochs += 1
        if score < self.record.best_score:
            self.record.best_score, self.record.stale_epochs = score, 0
            self._best_weights = {k: v.clone() for k, v in self.module.state_dict().items()}

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run one part of an epoch, and turn a numerical breakdown into ``record.diverged``."""
        if self.record.diverged is not None:
            return
        try:
            action(*arguments)
        except (FloatingPointError, torch.linalg.LinAlgError) as error:
            # Before any update the weights cannot be to blame: the data or the call is wrong.
            if not self._step_losses and not self.record.losses:
                raise
            self.record.diverged = f"epoch {len(self.record.losses) + 1}: {error}"

    def _call(self, function: Callable[..., Any], *batch: Tensor) -> Any:
        """Call the user's code. Its ``ValueError`` is a breakdown only if the weights cause it.

        A covariance that is no longer finite and a wrong shape both raise one. They differ in
        that the first goes away with the starting weights, of this learner and those beside it.
        """
        try:
            return function(*batch)
        except ValueError as error:
            if self._works(function, batch, False) or not self._works(function, batch, True):
                raise
            raise FloatingPointError(error) from error

    def _works(self, function: Callable[..., Any], batch: Sequence[Tensor], start: bool) -> bool:
        with ExitStack() as stack:
            for each in self._beside or [self]:
                stack.enter_context(each._holding(each._weights() | (each._start if start else {})))
            try:
                function(*batch)
            except Exception:
                return False
        return True

    def _finish(self) -> None:
        """Leave the result in the module, and set aside what further training would need."""
        if self._set_aside is None and (self._best_weights or self._averaged):
            reached = {name: t.clone() for name, t in self._weights().items()}
            if self._best_weights:
                self.module.load_state_dict(self._best_weights)
            else:
                self._assign(self._averaged)
            self._set_aside = {n: (reached[n], t.clone()) for n, t in self._weights().items()}
        self.module.eval()

    def _take_up_training(self) -> None:
        """Undo ``_finish``, except for tensors that the user has changed since."""
        weights = self._weights()
        for name, (reached, result) in (self._set_aside or {}).items():
            if torch.equal(weights[name].cpu(), result.cpu()):
                weights[name].copy_(reached)
        self._set_aside = None

    def _weights(self) -> Weights:
        """What training changes. The tensors share the module's memory."""
        named = self._trained | dict(self.module.named_buffers())
        return {name: t.detach() for name, t in named.items() if _is_writable(t)}

    def _assign(self, values: Weights) -> None:
        for name, tensor in self._weights().items():
            if name in values:
                tensor.copy_(values[name])

    @contextmanager
    def _holding(self, values: Weights) -> Iterator[None]:
        """The module has ``values`` inside, and its own again afterwards."""
        own = {name: t.clone() for name, t in self._weights().items() if name in values}
        try:
            self._assign(values)
            yield
        finally:
            self._assign(own)


def train(
    learners: Iterable[Learner],
    batches: Iterable[Sequence[Tensor]],
    epochs: int,
    *,
    on_epoch: Callable[[int], object] | None = None,
) -> None:
    """Train every learner on the same batches until each has done ``epochs`` epochs.

    Values reach the host once per epoch, never per step. A learner whose loss stops being
    finite, or whose covariance stops being positive definite, is marked in ``record.diverged``
    and the others go on. Other errors are raised. Each learner continues from its own epoch, and
    several calls equal one. Modules end in eval mode, or after an exception in the modes they had.

    Args:
        batches: Iterated once per epoch, after its ``set_epoch(epoch)`` if it has one. Each
            batch is a sequence of tensors, which are moved to the learners' device.
        on_epoch: Called with the number of finished epochs: for progress and checkpoints.
    """
    learners = list(learners)
    if not learners:
        raise ValueError("learners must hold at least one Learner, got none.")
    modes = {module: module.training for each in learners for module in each.module.modules()}
    try:
        for learner in learners:
            learner._beside = learners
        while left := [e for e in learners if e.active and len(e.record.losses) < epochs]:
            epoch = min(len(each.record.losses) for each in left)
            if hasattr(batches, "set_epoch"):
                batches.set_epoch(epoch)
            _run_epoch([each for each in left if len(each.record.losses) == epoch], batches)
            if on_epoch is not None:
                on_epoch(epoch + 1)
    except BaseException:
        for module, training in modes.items():
            module.training = training
        raise
    finally:
        for learner in learners:
            learner._beside = []
    for learner in learners:
        learner._finish()


def _run_epoch(learners: Sequence[Learner], batches: Iterable[Sequence[Tensor]]) -> None:
    device = learners[0].device
    for learner in learners:
        learner._attempt(learner._begin_epoch)
    with torch.enable_grad():
        for batch in batches:
            batch = [tensor.to(device, non_blocking=device.type == "cuda") for tensor in batch]
            for learner in learners:
                learner._attempt(learner._step, batch)
    for learner in learners:
        learner._attempt(learner._end_epoch)


def _is_writable(tensor: Tensor) -> bool:
    """A sparse or an expanded buffer is a constant."""
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return False
    return all(
        stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _mean_over_ranks(value: Tensor, module: nn.Module) -> float:
    """Replicas must agree on a score, or their schedules and stopping would drift apart."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        value = value / module.process_group.size()
        torch.distributed.all_reduce(value, group=module.process_group)
    return float(value)


class _GraphedStep:
    """Runs a step eagerly a few times for each batch shape, then replays it as a CUDA graph."""

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._eager_steps: dict[tuple[torch.Size, ...], int] = {}
        self._captured: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]
        ] = {}

    def clear(self) -> None:
        self._captured.clear()

    def __call__(self, *batch: Tensor) -> Tensor:
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._captured:
            self._eager_steps[shapes] = self._eager_steps.get(shapes, 0) + 1
            if self._eager_steps[shapes] <= _EAGER_STEPS_BEFORE_CAPTURE:
                return self._on_capture_stream(batch)
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
            with torch.cuda.device(self._device), torch.cuda.graph(graph, stream=self._stream):
                self._captured[shapes] = graph, inputs, self._step(*inputs)
        graph, inputs, loss = self._captured[shapes]
        for static, tensor in zip(inputs, batch, strict=True):
            static.copy_(tensor)
        graph.replay()
        return loss.clone()

    def _on_capture_stream(self, batch: Sequence[Tensor]) -> Tensor:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            loss = self._step(*batch)
        current.wait_stream(self._stream)
        return loss
