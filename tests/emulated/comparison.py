"""How results are judged: by the doctor's measure and the doctor's tolerances."""

import importlib

import torch

from spatialvar_cuda.kernels._check import TOLERANCE, relative_error


def agree(got, want, dtype):
    """Whether each tensor is within the tolerance of ``dtype`` of its partner. NaN is not."""
    return all(
        ours.shape == theirs.shape and (ours - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()
        for ours, theirs in zip(got, want, strict=True)
    )


def assert_doctors_checks_pass(folder, backend):
    """Those of one folder of ``spatialvar_cuda.kernels``, in both dtypes."""
    checks = importlib.import_module(f"spatialvar_cuda.kernels.{folder}.checks").checks
    for dtype, tolerance in TOLERANCE.items():
        for check in checks(torch.device("cpu"), dtype):
            if backend in check.backends:
                error = relative_error(check, backend)
                assert error <= tolerance, f"{check.name} differs from its twin in {dtype}"
