"""The two ways in which the engine declines a model."""


class Unsupported(Exception):
    """The fast strategies cannot serve this model. The message completes "because ..."."""


class ModelError(ValueError):
    """The model has no per-sample derivatives that could be trusted, by any strategy."""


def mixes_samples() -> ModelError:
    return ModelError(
        "The model mixes samples: one row of its output depends on other rows of the batch, so it "
        "has no Jacobian per sample. The usual causes are attention or a recurrent layer without "
        "batch_first=True, and a mean or softmax over axis 0."
    )


def disconnected(at: str | None) -> ModelError:
    point = "x" if at is None else f"the output of {at!r}"
    return ModelError(
        f"The model's output does not depend on {point} through differentiable operations, so "
        "both terms would be zero. If part of the model runs under no_grad, detaches or leaves "
        "PyTorch, pass at= to expand around a submodule after that part."
    )
