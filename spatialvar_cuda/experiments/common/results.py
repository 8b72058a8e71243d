"""A run's folder: its settings, and one file for each finished trial.

Nothing here knows which experiment it serves. A record is a JSON object under a ``Key``.
"""

import hashlib
import io
import json
import platform
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..._common.files import write_atomically
from .errors import ExperimentError

FORMAT_VERSION = 1

TrialRecord = dict[str, Any]


class Key(NamedTuple):
    """One method's trial on one case: a data set, a dimension or a sinusoid."""

    case: str
    method: str
    trial: int

    @classmethod
    def of(cls, record: TrialRecord) -> Self:
        return cls(record["case"], record["method"], record["trial"])


class Run:
    """The results of one experiment under one set of settings.

    The folder's name holds a digest of the settings, so other settings get another folder.

    Args:
        settings: all that affects a trial's result, as JSON values.
    """

    def __init__(self, root: Path, experiment: str, settings: Mapping[str, Any]) -> None:
        self.header = json.loads(json.dumps({"experiment": experiment, "settings": settings}))
        name = digest(json.dumps(self.header, sort_keys=True).encode())
        self.folder = root / f"{experiment}-{name[:8]}"
        path = self.folder / "settings.json"
        if not path.exists():
            try:
                write_json(path, self.header)
            except OSError as error:
                raise ExperimentError(
                    f"Cannot write results to {self.folder}: {error}. Choose another --out."
                ) from error
        elif read_json(path) != self.header:
            raise ExperimentError(f"{path} holds other settings. Choose another --out.")

    def records(self) -> dict[Key, TrialRecord]:
        """Every finished trial."""
        records = {}
        for path in sorted(self.folder.glob("trials/*/[!.]*.json")):
            record = read_json(path)
            if missing := sorted(set(Key._fields) - set(record)):
                raise ExperimentError(f"{path} has no {missing[0]!r}. Delete it and run again.")
            records[Key.of(record)] = record
        return records

    def save(self, record: TrialRecord) -> None:
        """Store a finished trial, unless it is there already."""
        case, method, trial = Key.of(record)
        path = self.folder / "trials" / case / f"{method}-{trial}.json"
        if not path.exists():
            write_json(path, record)


def digest(content: bytes) -> str:
    """Tells one set of settings or data from another."""
    return hashlib.sha256(content).hexdigest()[:16]


def write_with(save: Callable[..., object], path: Path, **options: Any) -> None:
    """Store what ``save(file, **options)`` writes, atomically."""
    buffer = io.BytesIO()
    save(buffer, **options)
    write_atomically(path, buffer.getvalue())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write strict JSON, with the format version, atomically."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Read what ``write_json`` wrote."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ExperimentError(f"Cannot read {path}: {error}. Delete it and run again.") from error
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise ExperimentError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade spatialvar_cuda, or choose another --out."
        )
    return dict(content)


def new_record(key: Key, content: TrialRecord, device: torch.device) -> TrialRecord:
    """``content`` with its key, and with the versions and the hardware behind it."""
    try:
        own = metadata.version("spatialvar_cuda")
    except metadata.PackageNotFoundError:
        own = "not installed"
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    environment = {
        "spatialvar_cuda": own,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }
    return {**key._asdict(), **content, "environment": environment}
