"""The exact slow path: plain autograd on the model itself, a few rows of each Hessian at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import OpOverload
from ...kernels import gram
from .._options import Options
from ..capture.problem import Problem
from ..capture.switches import NO_CUDNN, hold
from ..capture.verify import agree, roughly_agree
from ..capture.watch import Watch, tensors_in
from ..errors import MixesSamples, ModelError, disconnected, too_large
from .custom_functions import check_custom_functions
from .seed import Seed
from .terms import Terms, in_chunks

# The most batches of Hessian rows for one sample. A job that needs more is refused.
_MAX_PASSES = 256


@dataclass
class Survey:
    """The model's output, and how many samples and Hessian rows fit in memory at once.

    Attributes:
        steered: Whether the model reads values into Python.
        alone: Whether each sample is run by itself. An adaptive solver picks its steps for the
            whole batch, which ties the samples together, though only within its tolerance.
    """

    mean: Tensor
    inputs: int
    rows: int
    lanes: int
    bytes: float
    work: float
    steered: bool
    alone: bool


class _Meter(Watch):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0  # of all results
        self.work = 0  # multiply-adds, roughly

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not op.is_view:
            self.bytes += sum(out.numel() * out.element_size() for out in tensors_in(result))
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
                self.work += result.numel() * args[-1].shape[-2]
            elif op is torch.ops.aten.convolution.default:
                self.work += result.numel() * args[1].shape[1:].numel()
        return result


def survey(problem: Problem, options: Options, graph: bool) -> Survey:
    """Run the model once, to size the job and to refuse what no strategy can serve."""
    batch = len(problem.x)
    if not batch:
        problem = problem.first_sample()
    count, watch = len(problem.x), _Meter()
    before: list[Any] = []

    def begin(point: Tensor) -> Tensor:
        before[:] = point, watch.bytes
        watch.bytes = watch.work = 0
        return point

    mean, alone = problem.mean(begin, watch), False
    try:
        divisible = count < 2 or _is_divisible(problem, mean)
    except MixesSamples:
        if not watch.steered:
            raise
        divisible = alone = True
    point, earlier = before
    m, n = point.numel() // count, mean.shape[1]
    activations = watch.bytes / count
    lane = 4 * activations + 4 * n * m * point.element_size()
    fixed = earlier / count + 4 * activations + 2 * n * m * point.element_size()
    second, limit = options.order == 2, options.limit_on(problem.x.device)
    if graph:  # autograd keeps every lane of every sample
        rows, lanes, size = batch, m, batch * (fixed + n * lane * (m if second else 1))
    else:
        least = 1 if divisible else count
        lanes = int(min(m, max(-(-m // _MAX_PASSES), (limit / least - fixed) / lane)))
        sample = fixed + lanes * lane * second
        rows = int(min(batch, max(least, limit / sample)))
        size = rows * sample
    work = watch.work / count * n * (3 * m if second else 1)
    if size > limit:
        raise too_large(m, n, size, work, replace(options, strategy="autodiff"), limit)
    return Survey(mean[:batch], m, 1 if alone else rows, lanes, size, work, watch.steered, alone)


def _is_divisible(problem: Problem, mean: Tensor) -> bool:
    """Whether part of the batch gives its part of the output."""
    half = slice(len(mean) // 2, None)
    shared_context = any(problem.per_sample[1:])  # perhaps: its first axis may be B by chance
    try:
        if agree(problem.rows(half).mean(), mean[half], mean.dtype):
            return True
    except Exception:  # it needs this batch size; the gradients will show if it mixes samples
        return False
    if not agree(problem.mean(), mean, mean.dtype):
        raise ModelError(
            "The model does not give the same output twice for the same input in eval mode, so it "
            "has no one derivative."
        )
    if shared_context:
        return False
    raise MixesSamples


def autodiff(
    problem: Problem, options: Options, covariance: Tensor | None, trace: bool, graph: bool
) -> Terms:
    found = survey(problem, options, graph)
    dtype = torch.promote_types(found.mean.dtype, torch.float32)
    with torch.set_grad_enabled(graph):
        seed = Seed.of(covariance, found.inputs, problem.x, dtype)
    if not len(problem.x):
        return Terms.empty(found.mean.shape[1], problem.x, trace)

    def expand(found: Survey) -> Terms:
        def chunk(rows: slice) -> Terms:
            part = _Pass(problem.rows(rows), seed.rows(rows), options, graph)
            got, want = part.mean.detach(), found.mean[rows]
            if not (
                agree(got, want, want.dtype) or found.alone and roughly_agree(got, want, found.mean)
            ):
                raise MixesSamples
            if not rows.start:
                part.check_independence()
                if options.order == 2:
                    check_custom_functions(problem.rows(rows), part.mean)
            return part.terms(found.lanes, trace, dtype)

        with torch.enable_grad():
            return in_chunks(chunk, len(problem.x), found.rows)

    if not problem.x.is_cpu:
        hold(NO_CUDNN)
    try:
        return expand(found)
    except MixesSamples:
        if found.alone or not found.steered:
            raise
        return expand(replace(found, rows=1, alone=True))


class _Pass:
    """One forward pass. The samples are independent, so one gradient serves them all."""

    def __init__(self, problem: Problem, seed: Seed, options: Options, graph: bool) -> None:
        def begin(point: Tensor) -> Tensor:
            return (
                point.clone() if graph and point.requires_grad else point.detach().requires_grad_()
            )

        self.point, mean = problem.run(begin)
        self.mean = mean.reshape(len(problem.x), -1)
        self.seed, self.options, self.graph = seed, options, graph

    def _gradient(
        self, values: Tensor, weights: Tensor, graph: bool, batched: bool = False
    ) -> Tensor | None:
        if not values.requires_grad:
            return None
        (gradient,) = torch.autograd.grad(
            values,
            self.point,
            weights.to(values.dtype),
            retain_graph=True,
            create_graph=graph,
            allow_unused=True,
            is_grads_batched=batched,
        )
        return None if gradient is None else gradient.reshape(*weights.shape[:-1], -1)

    def check_independence(self) -> None:
        batch, n = self.mean.shape
        rows = torch.arange(batch, device=self.mean.device)
        weights = torch.arange(1, batch * n + 1, device=rows.device).view(batch, n).cos()
        for chosen in (rows % 2 == 0, rows % 2 == 1, rows < batch // 2, rows >= batch // 2):
            gradient = self._gradient(self.mean, weights * chosen[:, None], False)
            if gradient is None:
                raise disconnected(self.options.at)
            if gradient[~chosen].nan_to_num().any():
                raise MixesSamples

    def _slope(self, output: int, graph: bool) -> Tensor:
        weights = torch.zeros_like(self.mean)
        weights[:, output] = 1
        slope = self._gradient(self.mean, weights, graph)
        assert slope is not None
        return slope

    def _bends(self, output: int, directions: Tensor) -> Tensor:
        """``H_i`` times each of ``directions``, ``(lanes, B, m)``."""
        slope = self._slope(output, True)
        try:
            try:
                bends = self._gradient(slope, directions, self.graph, batched=True)
            except RuntimeError:  # not every backward pass can be batched
                each = [self._gradient(slope, one, self.graph) for one in directions]
                bends = None if each[0] is None else torch.stack(each)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise ModelError(
                f"Autograd has no second derivative of the model ({error}). Pass order=1, or "
                "give that op an equivalent with register_rule."
            ) from error
        return torch.zeros_like(directions) if bends is None else bends

    def terms(self, lanes: int, trace: bool, dtype: torch.dtype) -> Terms:
        (batch, n), seed, backend = self.mean.shape, self.seed, self.options.backend
        jacobian = torch.stack([self._slope(i, self.graph) for i in range(n)], 1).to(dtype)
        terms = Terms.flat(gram(seed.apply(jacobian), backend=backend), trace)
        if self.options.order == 1:
            return terms
        first, second, traces = terms
        for start in range(0, seed.size, lanes):
            group = torch.arange(start, min(start + lanes, seed.size), device=jacobian.device)
            directions = seed.columns(group, jacobian).expand(-1, batch, -1)
            bends = torch.stack([self._bends(i, directions) for i in range(n)]).to(dtype)
            rows = seed.apply(bends.permute(2, 0, 1, 3).flatten(1, 2)).unflatten(1, (n, -1))
            second = second + gram(rows.flatten(2), backend=backend)
            if traces is not None:
                traces = traces + rows.diagonal(start, 2, 3).sum(2)
        return Terms(first, second, traces)
