"""Train one pose method, with a checkpoint after every epoch."""

import math
import pickle
import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...pose import Covariance, Crops, PoseHead, PoseModel, heatmap_loss
from ...training import Learner, Plateau, train
from ..common.errors import ExperimentError
from ..common.methods import METHODS
from ..common.ranks import Ranks
from ..common.results import TrialRecord, write_with
from .data import TrainingBatches, plain_batches
from .settings import PoseSettings

_WARMUP = "warmup"
_CHECKPOINT_VERSION = 1


def method_loss(
    method: str, model: nn.Module, settings: PoseSettings, crops: Tensor, joints: Tensor
) -> Tensor:
    """The heatmap loss plus the method's, averaged over the batch. NaN joints are marginalised."""
    with torch.autocast(crops.device.type, torch.bfloat16, enabled=settings.mixed_precision):
        dist = model(crops)
    loss = heatmap_loss(dist.extras[0], joints, sigma=settings.sigma)
    if method != _WARMUP:
        loss = loss + METHODS[method].marginal_loss(dist, joints.flatten(1))
    return loss.mean()


@dataclass
class Trial:
    """One seed's training. All its methods start from the same weights and see the same batches.

    Attributes:
        folder: the run's. Checkpoints go into ``checkpoints/``.
    """

    number: int
    crops: Crops
    settings: PoseSettings
    folder: Path
    ranks: Ranks
    workers: int | None = None

    def __post_init__(self) -> None:
        self.seed = self.settings.seed + self.number
        self.batches = TrainingBatches(
            self.crops, self.settings, self.seed, self.ranks, self.workers
        )

    def fit(self, method: str) -> tuple[PoseModel, TrialRecord]:
        """Train ``method`` from where its checkpoint stands. CPU time covers all sittings."""
        settings = self.settings
        model = self.build(METHODS[method].covariance)
        if settings.warmup_epochs:
            model.hourglass.load_state_dict(self._warm_hourglass.state_dict())
            assert isinstance(model.layer.head, PoseHead)
            model.layer.head.start_at_identity()
        return model, self._train(method, model, settings.epochs, settings.lr)

    @cached_property
    def _warm_hourglass(self) -> nn.Module:
        model, settings = self.build("identity"), self.settings
        record = self._train(_WARMUP, model, settings.warmup_epochs, settings.warmup_lr)
        if reason := record["diverged"]:
            raise ExperimentError(f"The warm-up diverged in {reason}. Try another --seed.")
        return model.hourglass

    def build(self, covariance: Covariance) -> PoseModel:
        """A model whose weights depend on the seed alone."""
        settings, skeleton = self.settings, self.crops.people.skeleton
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            model = PoseModel(settings.hourglass, covariance, skeleton, settings.margin)
        # A singular Σ then gives a NaN loss, which reaches all ranks, and not an error on one.
        model.layer.validate_args = False
        return model.to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _train(self, name: str, model: PoseModel, epochs: int, lr: float) -> TrialRecord:
        settings, ranks = self.settings, self.ranks
        replica = ranks.replicate(model)
        on_plateau = settings.schedule == "plateau"
        learner = Learner(
            replica,
            partial(method_loss, name, replica, settings),
            lr=lr,
            plateau=Plateau() if on_plateau else None,
            validate=partial(self._coordinate_error, model) if on_plateau else None,
        )
        path = self.folder / "checkpoints" / f"{name}-{self.number}.pt"
        start = time.process_time()
        if checkpoint := ranks.from_leader(partial(_read_checkpoint, path)):
            learner.load_state_dict(checkpoint["learner"])
            start -= checkpoint["cpu_seconds"]

        def after(epoch: int) -> None:
            if not on_plateau:
                rate = lr * (1 + math.cos(math.pi * epoch / epochs)) / 2
                learner.optimizer.param_groups[0]["lr"] = rate
            if ranks.leads:
                state = {
                    "version": _CHECKPOINT_VERSION,
                    "learner": learner.state_dict(),
                    "cpu_seconds": time.process_time() - start,
                }
                write_with(partial(torch.save, state), path)
            bar.set_postfix_str(learner.record.diverged or f"loss {learner.record.losses[-1]:.4g}")
            bar.update()

        done = len(learner.record.losses)
        title = f"trial {self.number}, {name}"
        with tqdm(desc=title, total=epochs, initial=done, disable=not ranks.leads) as bar:
            train([learner], self.batches, epochs, on_epoch=after)
        if ranks.count > 1:  # Each rank's running statistics have seen its own last share.
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        record, seconds = learner.record, time.process_time() - start
        return {"diverged": record.diverged, "losses": record.losses, "cpu_seconds": seconds}

    def _coordinate_error(self, model: PoseModel) -> Tensor:
        errors = [
            (model.hourglass(crops)[0].view_as(joints) - joints).norm(dim=-1)
            for crops, joints in plain_batches(self.crops, self.settings.batch_size, self.ranks)
        ]
        return torch.cat(errors).nanmean()


def _read_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError) as error:
        raise ExperimentError(f"{path} is damaged. Delete it to train that part anew.") from error
    if not isinstance(state, dict) or state.get("version") != _CHECKPOINT_VERSION:
        raise ExperimentError(
            f"{path} is not a checkpoint of version {_CHECKPOINT_VERSION}. "
            "Upgrade spatialvar_cuda, or choose another --out."
        )
    return state
