"""``spatialvar doctor``: what was built, and each kernel against its twin on every device."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from .kernels import Backend, _native
from .kernels._backend import why_no_triton
from .kernels._check import TOLERANCE, Check, all_checks, relative_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="list every check")


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if a kernel fails; one that was not built is no failure."""
    for label, text in describe_build():
        print(f"{label:<16}{text}")
    verdicts: list[bool] = []
    gpus = range(torch.cuda.device_count())
    for device in [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]:
        obstacles: dict[Backend, str | None] = {"native": _native.why_not_on(device)}
        if (reason := why_no_triton(device)) is None or device.type == "cuda":
            obstacles["triton"] = reason
        for backend, obstacle in obstacles.items():
            title = f"\n{backend} kernels on {_name(device)}"
            if obstacle:
                print(f"{title}: unavailable, because {obstacle}")
            else:
                print(title)
                verdicts += _check_backend(device, backend, args.verbose)
    if not all(verdicts):
        print(f'\n{verdicts.count(False)} of {len(verdicts)} checks FAILED. Pass backend="torch".')
        return 1
    if verdicts:
        print(f"\nAll {len(verdicts)} checks passed.")
    else:
        print("\nNo kernel can run here. The PyTorch twins give the same results, more slowly.")
    return 0


def describe_build() -> Iterator[tuple[str, str]]:
    """Labelled lines on the versions and on the extension."""
    yield "spatialvar_cuda", f"{_version('spatialvar_cuda')} in {Path(__file__).parent}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, GPUs found: {torch.cuda.device_count()}"
    yield "Triton", _version("triton")
    loaded = _native.extension()
    if loaded.cpu_target is None:
        yield "extension", f"missing: {_native.why_unavailable('cpu')}"
        return
    threads = f"OpenMP, threads: {torch.get_num_threads()}" if loaded.openmp else "no OpenMP"
    yield "CPU kernels", f"built (compiler {loaded.compiler}), using {loaded.cpu_target}, {threads}"
    yield "CUDA kernels", "built" if "cuda" in loaded.targets else f"not built: {loaded.problem}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({torch.cuda.get_device_name(device)})"


def _check_backend(device: torch.device, backend: Backend, verbose: bool) -> list[bool]:
    """Print a line for each kernel (or each check) and return whether each check passed."""
    rows: dict[str, list[tuple[torch.dtype, float]]] = {}
    for dtype in TOLERANCE:
        for check in all_checks(device, dtype):
            if backend in check.backends:
                name = check.name if verbose else check.name.partition(",")[0]
                rows.setdefault(name, []).append((dtype, _error(check, backend)))
    verdicts = []
    width = max(map(len, rows))
    for name, results in rows.items():
        passed = [error <= TOLERANCE[dtype] for dtype, error in results]
        verdicts += passed
        worst = [
            f"{str(dtype).removeprefix('torch.')} {torch.tensor(errors).max():.0e}"
            for dtype in TOLERANCE
            if (errors := [error for each, error in results if each is dtype])
        ]
        status = "ok" if all(passed) else "FAILED"
        print(f"  {name:<{width}}  {status:<6}  relative error: {', '.join(worst)}")
    return verdicts


def _error(check: Check, backend: Backend) -> float:
    try:
        return relative_error(check, backend)
    except Exception as error:  # one broken kernel must not hide the state of the others
        print(f"  {check.name} raised {type(error).__name__}: {error}")
        return float("nan")
