"""The instruction set of the dense executor, and the checks that make a program safe to run.

The ops are documented in ``_dense.py``.
"""

from collections.abc import Sequence
from typing import NamedTuple

ABSENT = -1
BATCH = -1  # in a shape

# Each function's default scalars, in the order of ``Function`` in csrc/fused/plan.h.
_FUNCTIONS: dict[str, tuple[float, ...]] = {
    "relu": (),
    "leaky_relu": (0.01,),
    "hardtanh": (-1.0, 1.0),
    "elu": (1.0, 1.0, 1.0),
    "tanh": (),
    "sigmoid": (),
    "silu": (),
    "gelu": (),
    "gelu_tanh": (),
    "softplus": (1.0, 20.0),
    "mish": (),
    "exp": (),
    "log": (),
    "sin": (),
    "cos": (),
    "sqrt": (),
    "rsqrt": (),
    "reciprocal": (),
    "square": (),
}
DENSE_FUNCTIONS = tuple(_FUNCTIONS)
PIECEWISE_LINEAR = frozenset({"relu", "leaky_relu", "hardtanh"})


class Instruction(NamedTuple):
    """One op, which writes a new register of ``size`` features."""

    op: str
    size: int
    sources: tuple[int, ...]
    tensors: tuple[int, ...] = ()
    scalars: tuple[float, ...] = ()
    index: tuple[int, ...] = ()  # type: ignore[assignment]  # It hides tuple.index.


class _Signature(NamedTuple):
    sources: int | None
    tensors: int = 0
    required_tensors: int = 0
    scalars: tuple[float, ...] = ()


_SIGNATURES = {
    "linear": _Signature(1, tensors=2, required_tensors=1),
    "affine": _Signature(1, tensors=2, scalars=(1.0, 1.0, 0.0)),
    "batch_norm": _Signature(1, tensors=4, required_tensors=2, scalars=(1e-5,)),
    "add": _Signature(2, scalars=(1.0,)),
    "mul": _Signature(2),
    "sum": _Signature(1, scalars=(1.0,)),
    "max": _Signature(1),
    "gather": _Signature(1),
    "concat": _Signature(None),
    "fixed": _Signature(0, tensors=1, required_tensors=1),
    **{name: _Signature(1, scalars=scalars) for name, scalars in _FUNCTIONS.items()},
}


def completed(in_features: int, instructions: Sequence[Instruction]) -> list[Instruction]:
    """The instructions with every default filled in. Raises ``ValueError`` on a malformed one."""
    if in_features < 1:
        raise ValueError(f"in_features must be at least 1, got {in_features}.")
    sizes, program = [in_features], []
    for position, instruction in enumerate(instructions):
        if problem := _problem(instruction, sizes):
            raise ValueError(f"Instruction {position} ({instruction.op}) {problem}.")
        op, size, sources, tensors, scalars, index = instruction
        signature = _SIGNATURES[op]
        tensors = (*tensors, *[ABSENT] * (signature.tensors - len(tensors)))
        scalars = (*map(float, scalars), *signature.scalars[len(scalars) :])
        program.append(Instruction(op, size, tuple(sources), tensors, scalars, tuple(index)))
        sizes.append(size)
    return program


def _problem(instruction: Instruction, sizes: list[int]) -> str | None:
    op, size, sources, tensors, scalars, index = instruction
    if op not in _SIGNATURES:
        return f"is not one of {', '.join(_SIGNATURES)}"
    signature = _SIGNATURES[op]
    if signature.sources is None and not sources:
        return "takes one or more sources, got 0"
    if signature.sources not in (None, len(sources)):
        return f"takes {signature.sources} sources, got {len(sources)}"
    if not all(0 <= source < len(sizes) for source in sources):
        return f"must read registers 0 to {len(sizes) - 1}, got {sources}"
    required = signature.required_tensors
    if not required <= len(tensors) <= signature.tensors or ABSENT in tensors[:required]:
        return f"takes {required} to {signature.tensors} tensors, got {tensors}"
    if min(tensors, default=0) < ABSENT:
        return f"takes positions of tensors, or {ABSENT} for none, got {tensors}"
    if len(scalars) > len(signature.scalars):
        return f"takes at most {len(signature.scalars)} scalars, got {len(scalars)}"
    widths = [sizes[source] for source in sources]
    if op == "gather" and not all(0 <= feature < widths[0] for feature in index):
        return f"must index features 0 to {widths[0] - 1}"
    if op in ("add", "mul") and min(widths) not in (1, max(widths)):
        return f"cannot broadcast sizes {widths}"
    special = {"linear": size, "sum": 1, "max": 1, "gather": len(index), "concat": sum(widths)}
    expected = special.get(op, max(widths, default=size))
    if size != expected or size < 1:
        return f"must have size {expected or 'at least 1'}, got {size}"
    return None


def tensor_shapes(in_features: int, program: Sequence[Instruction]) -> dict[int, tuple[int, ...]]:
    """The shape in which each position of the tensor list is read."""
    sizes = [in_features, *(instruction.size for instruction in program)]
    shapes: dict[int, tuple[int, ...]] = {}
    for op, size, sources, tensors, _, _ in program:
        for slot, position in enumerate(tensors):
            shape: tuple[int, ...] = (BATCH, size) if op == "fixed" else (size,)
            if (op, slot) == ("linear", 0):
                shape = (size, sizes[sources[0]])
            if position == ABSENT or shapes.setdefault(position, shape) == shape:
                continue
            raise ValueError(
                f"Tensor {position} is read both as {shapes[position]} and as {shape}. "
                "List it once for each."
            )
    return shapes
