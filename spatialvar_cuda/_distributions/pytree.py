"""Makes the distributions pytrees, so that export and ``torch.func`` find the tensors in them."""

from collections.abc import Iterable
from typing import Any

from .._common.torch_private import pytree
from ..kernels._gaussian.twin import Parts
from .gaussian import Gaussian, _build
from .mixture import Mixture
from .moments import Moments
from .student import StudentT

# The context is saved with an exported program, as JSON.
_FORMAT = 1


def _check_format(name: str, context: list[Any]) -> None:
    if context[0] != _FORMAT:
        raise ValueError(f"This {name} has format {context[0]}, but this version reads {_FORMAT}.")


def _flatten(dist: Gaussian) -> tuple[list[Any], list[Any]]:
    mean, parts, known, given = dist._moments
    fields = {"mean": mean, **parts._asdict(), "known": known, "extras": dist.extras}
    present = {name: value for name, value in fields.items() if value is not None}
    backend, validate_args, shape = dist._settings
    settings = [backend, validate_args, None if shape is None else list(shape)]
    return list(present.values()), [_FORMAT, list(present), given, *settings]


def _flatten_with_keys(dist: Gaussian) -> tuple[list[Any], list[Any]]:
    values, context = _flatten(dist)
    return list(zip(map(pytree.GetAttrKey, context[1]), values, strict=True)), context


def _unflatten(values: Iterable[Any], context: list[Any]) -> Gaussian:
    _check_format("Gaussian", context)
    _, names, given, backend, validate_args, shape = context
    fields = dict(zip(names, values, strict=True))
    parts = Parts(*map(fields.get, Parts._fields))
    moments = Moments(fields["mean"], parts, fields.get("known"), given)
    settings = (backend, validate_args, None if shape is None else tuple(shape))
    return _build(moments, settings, fields["extras"])


pytree.register_pytree_node(
    Gaussian,
    _flatten,
    _unflatten,
    serialized_type_name="spatialvar_cuda.Gaussian",
    flatten_with_keys_fn=_flatten_with_keys,
)


def _register_composite(kind: type[StudentT] | type[Mixture], *fields: str) -> None:
    """For a distribution that is another one and a tensor, which ``kind._of`` puts together."""

    def unflatten(values: Iterable[Any], context: list[Any]) -> Any:
        _check_format(kind.__name__, context)
        return kind._of(*values)

    pytree.register_pytree_node(
        kind,
        lambda dist: ([getattr(dist, name) for name in fields], [_FORMAT]),
        unflatten,
        serialized_type_name=f"spatialvar_cuda.{kind.__name__}",
        flatten_with_keys_fn=lambda dist: (
            [(pytree.GetAttrKey(name), getattr(dist, name)) for name in fields],
            [_FORMAT],
        ),
    )


_register_composite(StudentT, "_core", "_df")
_register_composite(Mixture, "components", "_log_weights")
