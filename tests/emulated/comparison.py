"""How results are judged: by the doctor's measure and the doctor's tolerances."""

from spatialvar_cuda.kernels._check import TOLERANCE


def agree(got, want, dtype):
    """Whether each tensor is within the tolerance of ``dtype`` of its partner. NaN is not."""
    return all(
        ours.shape == theirs.shape and (ours - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()
        for ours, theirs in zip(got, want, strict=True)
    )
