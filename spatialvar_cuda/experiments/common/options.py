"""The options that every ``spatialvar reproduce`` command takes."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from .errors import ExperimentError

T = TypeVar("T")


def add_common_arguments(
    parser: argparse.ArgumentParser, methods: Sequence[str], paper: Any
) -> None:
    """Add the shared options. ``paper`` has the paper's ``trials``, ``epochs`` and ``lr``."""
    add = parser.add_argument
    add("--quick", action="store_true", help="a small budget that takes about a minute")
    add("--trials", type=at_least(1), help=f"default: {paper.trials}")
    add("--epochs", type=at_least(1), help=f"default: {paper.epochs}")
    add("--methods", nargs="+", choices=methods, metavar="NAME", help=f"of {', '.join(methods)}")
    add("--held-out", action="store_true", help="train on 80%% of the rows and score the rest too")
    add("--max-rows", type=at_least(50), help="use a random sample of at most this many rows")
    add("--lr", type=_rate, help=f"starting learning rate (default: {paper.lr})")
    add("--batch-size", type=at_least(2), default=32, help="default: 32")
    add("--seed", type=at_least(0), default=0, help="trial t has seed SEED + t (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--threads", type=at_least(1), default=1, help="for each process (default: 1)")
    add("--out", type=Path, default=Path("results"), help="holds a folder for each run")


def override(preset: T, args: argparse.Namespace, **values: Any) -> T:
    """The dataclass ``preset`` with the options that the user gave, and then with ``values``."""
    given = {field.name: vars(args).get(field.name) for field in fields(preset)}  # type: ignore[arg-type]
    given = {name: value for name, value in given.items() if value is not None}
    return replace(preset, **given | values)  # type: ignore[type-var]


def choose_device(name: str) -> torch.device:
    """Under ``torchrun``, plain ``cuda`` deals a machine's GPUs out to its ranks."""
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    if name in [f"cuda:{index}" for index in range(gpus)]:
        return torch.device(name)
    raise ExperimentError(
        f"--device must be cpu or a CUDA device, got {name!r}. PyTorch sees {gpus} GPUs here."
    )


def at_least(minimum: int) -> Callable[[str], int]:
    """An argument type for whole numbers."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return rate
