"""A fitted estimator as one safetensors file: arrays and JSON, so loading runs no code."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch

from .._common.files import write_atomically
from ..calibration import Conformal
from ._heads import Head, ShrunkHead
from ._networks import Units
from ._predictor import Architecture, Model, Predictor

FORMAT_VERSION = 1

_KEY = "spatialvar_cuda.estimator"
_SCORES = "conformal_scores"


def write(
    path: str | os.PathLike[str],
    predictor: Predictor,
    conformal: Conformal | None,
    description: dict[str, Any],
) -> None:
    """Replace ``path`` in one step. ``description`` holds JSON values and NumPy ones."""
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    tensors = {name: t.cpu().contiguous().clone() for name, t in predictor.state_dict().items()}
    if conformal is not None:
        tensors[_SCORES] = conformal.scores
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": dataclasses.asdict(predictor.architecture),
        "description": description,
    }
    metadata = {_KEY: json.dumps(header, default=lambda value: value.tolist())}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def read(
    path: str | os.PathLike[str], model: Model | None
) -> tuple[Predictor, Conformal | None, dict[str, Any]]:
    """The arguments of ``write``, on the CPU."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            # Copies, so that the estimator outlives the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = header["format_version"]
        if version == FORMAT_VERSION:
            architecture = Architecture(**header["architecture"])
            description = header["description"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a complete file from SpatialVarianceRegressor.save: {error!r}."
        ) from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade spatialvar_cuda."
        )
    if architecture.own_model and model is None:
        raise ValueError(
            f"{path} was fitted with your own model, whose code is not stored. "
            "Pass one of the same architecture: load(path, model=...)."
        )
    if model is not None and not architecture.own_model:
        raise ValueError(f"{path} was fitted with the default network, so leave out model.")
    scores = tensors.pop(_SCORES, None)
    conformal = None if scores is None else Conformal.from_scores(scores, architecture.n)
    predictor = _empty(architecture, model)
    try:
        predictor.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit the model. {error}") from error
    return predictor.place("cpu"), conformal, description


def _empty(architecture: Architecture, model: Model | None) -> Predictor:
    # On the meta device, sizes in the header allocate nothing and draw no random numbers.
    with torch.device("meta"):
        layer = architecture.layer(architecture.mean(model))
        layer.head = ShrunkHead(cast(Head, layer.head))
        return Predictor(architecture, Units(architecture.m, architecture.n), layer)
