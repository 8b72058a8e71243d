"""A fused CPU executor for whole networks of per-sample vectors.

A program is a list of instructions over registers, each a vector of features per sample. Register
0 is the input, instruction ``k`` writes register ``k + 1``, and the last register is the output.
``Instruction(op, size, sources, tensors, scalars, index)`` names the registers that it reads, and
its tensors by their position in the list given to ``run``, or -1 for an absent one. Trailing
optional tensors and scalars may be left out. With sources ``a`` and ``b``:

==========  =========================  =================  ======================================
op          tensors                    scalars            result
==========  =========================  =================  ======================================
linear      weight (size, in), [bias]                     ``weight @ a + bias``
affine      [scale], [shift]           s0=1, s1=1, s2=0   ``a * scale * s0 + shift * s1 + s2``
batch_norm  mean, var, [weight, bias]  eps=1e-5           ``F.batch_norm`` in eval mode
add                                    s0=1               ``a + s0 * b``; size 1 broadcasts
mul                                                       ``a * b``; size 1 broadcasts
sum                                    s0=1               ``s0 * a.sum()``, of size 1
max                                                       ``a.max().detach()``, of size 1
gather                                                    ``a[index]``; features may repeat
concat                                                    all its sources, end to end
fixed       rows (B, size)                                the sample's row; it has no sources
leaky_relu                             slope=0.01
hardtanh                               low=-1, high=1     derivative 0 at the bounds
elu                                    alpha, scale,      ``aten.elu``, so also SELU and CELU
                                       input_scale = 1
softplus                               beta=1,
                                       threshold=20
==========  =========================  =================  ======================================

The other ``DENSE_FUNCTIONS`` take no scalars: relu, tanh, sigmoid, silu, gelu, gelu_tanh, mish,
exp, log, sin, cos, sqrt, rsqrt, reciprocal and square. At kinks all follow torch.

Tensors are on the CPU, have the dtype of ``x`` and any strides, and are read on every call. Any
that the table gives no shape may have any with ``size`` elements, or one, which is repeated.
A position is always read at one size. A sample whose input or output is not finite gets NaN in
all its terms; other samples are unaffected. Subnormal numbers are flushed to zero.
"""

import functools
import threading
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .compiler import Degree, compile_plan, degrees
from .instructions import DENSE_FUNCTIONS, Instruction, completed, tensor_shapes
from .plan import Plan, pack
from .schedule import Schedule, schedules
from .tensors import CPU, TensorTable

__all__ = ["DENSE_FUNCTIONS", "DenseProgram", "Instruction"]

_KEPT_WORKSPACE_BYTES = 64 << 20
_kept = threading.local()


class DenseProgram:
    """A checked list of instructions. It holds no tensors, and threads may share it.

    It needs the compiled extension: see ``_native.why_unavailable("cpu")``.

    Attributes:
        in_features, out_features: ``m`` and ``n``.
        curved: False if the Hessian is zero by construction. Order 2 then costs no more than 1.
    """

    def __init__(self, in_features: int, instructions: Sequence[Instruction]) -> None:
        self.in_features = in_features
        self.instructions = completed(in_features, instructions)
        self.out_features = self.instructions[-1].size if self.instructions else in_features
        self.curved = degrees(self.instructions)[-1] is Degree.CURVED
        self._table = TensorTable(in_features, tensor_shapes(in_features, self.instructions))
        self._plan = functools.cache(self._compile)
        self._schedule = functools.lru_cache(maxsize=256)(self._choose)

    def __reduce__(self) -> tuple[type, tuple[int, list[Instruction]]]:
        return DenseProgram, (self.in_features, self.instructions)

    def run(
        self,
        x: Tensor,
        tensors: Sequence[Tensor],
        strategy: str,
        order: int,
        scale: Tensor | None = None,
        trace: bool = False,
        memory_limit: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """``JJᵀ`` and ``Tr(H_i H_j)``, each ``(B, n, n)``, and ``Tr(H_i)`` ``(B, n)`` or None.

        All are float64 and carry no gradient.

        Args:
            x: ``(B, m)``, float32 or float64, any strides.
            strategy: ``"jets"`` or ``"sweep"``. Where no Hessian is needed, these are forward and
                reverse mode.
            order: with 1, both Hessian terms are zero.
            scale: ``(m,)``. Tangent ``a`` is seeded with ``scale[a] * e_a``.
            trace: whether to compute the third result.
            memory_limit: take the fastest tile whose workspace fits in so many bytes, or else
                the smallest. The workspace does not grow with ``B`` past one tile per thread.
        """
        if x.ndim != 2:
            raise ValueError(f"x must have shape (B, {self.in_features}), got {tuple(x.shape)}.")
        batch, n, dtype = x.shape[0], self.out_features, x.dtype
        schedule = self.schedule(strategy, order, batch, dtype, memory_limit)
        copies: list[Tensor] = []
        table = self._table.fill(x, scale, tensors, copies)
        jacobian = torch.empty(batch, n, n, dtype=torch.float64, device=CPU)
        hessian = torch.empty_like(jacobian)
        traces = jacobian.new_empty(batch, n) if trace else None
        workspace = _workspace(schedule.workspace_bytes)
        _native.launch(
            f"dense_{_native.SUFFIX[dtype]}",
            CPU,
            self._plan(strategy, order)[1].buffer_info()[0],
            table.buffer_info()[0],
            batch,
            schedule.samples,
            schedule.threads,
            schedule.together,
            workspace.data_ptr(),
            jacobian.data_ptr(),
            hessian.data_ptr(),
            0 if traces is None else traces.data_ptr(),
        )
        return jacobian, hessian, traces

    def seconds(
        self, strategy: str, order: int, batch: int, dtype: torch.dtype, limit: int | None = None
    ) -> float:
        """The estimated time of ``run``, with ``limit`` as its ``memory_limit``."""
        return self.schedule(strategy, order, batch, dtype, limit).seconds

    def workspace_bytes(
        self, strategy: str, order: int, batch: int, dtype: torch.dtype, limit: int | None = None
    ) -> int:
        """What ``run`` needs beside its results. Above ``limit`` only if no tile fits in it."""
        return self.schedule(strategy, order, batch, dtype, limit).workspace_bytes

    def schedule(
        self, strategy: str, order: int, batch: int, dtype: torch.dtype, limit: int | None = None
    ) -> Schedule:
        """How ``run`` would use torch's threads now."""
        target, threads = _native.extension().cpu_target, torch.get_num_threads()
        return self._schedule(strategy, order, max(batch, 1), dtype, limit, target, threads)

    def _compile(self, strategy: str, order: int) -> "tuple[Plan, array[int]]":
        if strategy not in ("jets", "sweep"):
            raise ValueError(f'strategy must be "jets" or "sweep", got {strategy!r}.')
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, got {order!r}.")
        plan = compile_plan(self.in_features, self.instructions, strategy, order)
        return plan, pack(plan)

    def _choose(
        self,
        strategy: str,
        order: int,
        batch: int,
        dtype: torch.dtype,
        limit: int | None,
        target: str | None,
        threads: int,
    ) -> Schedule:
        if target is None:
            raise RuntimeError(f"The dense executor cannot run: {_native.why_unavailable('cpu')}.")
        if dtype not in _native.SUFFIX:
            raise TypeError(f"x must be float32 or float64, got {dtype}.")
        plan, packed = self._plan(strategy, order)
        kernels, suffix = _native.extension().targets[target], _native.SUFFIX[dtype]
        found = schedules(plan, packed.buffer_info()[0], batch, threads, kernels, suffix)
        fitting = [one for one in found if limit is None or one.workspace_bytes <= limit]
        return min(fitting) if fitting else min(found, key=lambda one: one.workspace_bytes)


def release_workspace() -> None:
    """Free the scratch memory that this thread keeps between calls."""
    _kept.workspace = None


def _workspace(size: int) -> Tensor:
    """Scratch memory, kept for the thread's next call because fresh pages are slow to touch."""
    workspace = getattr(_kept, "workspace", None)
    if workspace is None or workspace.numel() < size:
        del workspace
        release_workspace()
        workspace = torch.empty(size, dtype=torch.uint8, device=CPU)
        if size <= _KEPT_WORKSPACE_BYTES:
            _kept.workspace = workspace
    return workspace
