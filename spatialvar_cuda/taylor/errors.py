"""The ways in which the engine declines a job."""

from ._options import Options


class Unsupported(Exception):
    """The fast strategies cannot serve this model. The message completes "because ..."."""


class Mismatch(Unsupported):
    """A recording did not give the model's output."""


class ModelError(ValueError):
    """The model has no per-sample derivatives that could be trusted, by any strategy."""


class HiddenCurvature(ModelError):
    """A root is exactly 0, and the Hessian depends on its square."""


class MixesSamples(ModelError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "The model mixes samples: one row of its output depends on other rows of the batch, "
            "so it has no Jacobian per sample. The usual causes are attention or a recurrent layer "
            "without batch_first=True, and a mean or softmax over axis 0."
        )


def disconnected(at: str | None) -> ModelError:
    point = "x" if at is None else f"the output of {at!r}"
    return ModelError(
        f"The model's output does not depend on {point} through differentiable operations, so "
        "both terms would be zero. If part of the model detaches or leaves PyTorch, "
        "pass at= to expand around a submodule after that part."
    )


def too_large(
    inputs: int, outputs: int, size: float, work: float, options: Options, limit: float
) -> ValueError:
    ways = ["pass at= to expand around a narrower submodule's output"]
    if options.order == 2:
        ways.append("order=1 to leave out the Hessian term")
    if options.order == 2 and options.strategy not in ("sketch", "autodiff"):
        ways.append('strategy="sketch" to estimate it')
    return ValueError(
        f"The terms for m = {inputs:,} inputs and n = {outputs:,} outputs need about "
        f"{describe_bytes(size)} and {work:.1e} multiply-adds for one sample, but memory_limit is "
        f"{describe_bytes(limit)}. Raise it, or {', or '.join(ways)}."
    )


def describe_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"
