"""Every use of a private part of torch.

Functions are looked up when they are called, so one that a release drops cannot break the import.
Where there is a public or a slower route, it is taken then.
"""

import sys
from collections.abc import Callable, Container
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import _C, Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "OpOverloadPacket", "pytree"]

# What is watching this thread


def recording() -> bool:
    """Whether a dispatch mode or ``jit.trace`` may be watching the ops."""
    try:
        return bool(_C._len_torch_dispatch_stack() or _C._get_tracing_state())
    except AttributeError:
        return True


def current_stream(device: int) -> int:
    """The handle of a GPU's current stream. The public route costs more than a launch."""
    try:
        return _C._cuda_getCurrentRawStream(device)
    except AttributeError:
        return torch.cuda.current_stream(device).cuda_stream


def dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(k) for k in range(_C._len_torch_dispatch_stack())]


def exporting() -> bool:
    """Like ``is_exporting``, which in torch 2.11 is also true under ``torch.compile``."""
    try:
        return torch.compiler._is_exporting_flag
    except AttributeError:
        return torch.compiler.is_exporting()


def in_transform() -> bool:
    """Whether a transform of ``torch.func`` is active."""
    try:
        return _C._are_functorch_transforms_active()
    except AttributeError:  # a kernel then fails on a tensor that has no memory
        return False


def is_traced() -> bool:
    """Whether tensors may have no values to read: under a compiler or ``torch.func``."""
    return torch.compiler.is_compiling() or in_transform()


def in_forward_mode() -> bool:
    """Whether forward-mode autodiff may be active."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_virtual(grad: Tensor) -> bool:
    """Whether a gradient may have no plain memory behind it: a batch, or a lazy zero."""
    try:
        return _C._functorch.is_legacy_batchedtensor(grad) or grad._is_zerotensor()
    except AttributeError:
        return True


# Ops


def schema(op: OpOverload) -> Any:
    """The op's ``arguments``, ``returns``, ``overload_name`` and ``is_mutable``."""
    return op._schema


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """``torch.einsum`` without its Python wrapper."""
    return getattr(torch, "_VF", torch).einsum(equation, operands)


def safe_softmax(x: Tensor, axis: int) -> Tensor:
    """Gives zeros for a row that is all masked."""
    return torch.ops.aten._safe_softmax.default(x, axis)


def exact_convolution(
    images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    """``torch.convolution``, which lets cuDNN round to TF32, in full precision."""
    if not images.is_cuda:
        return torch.convolution(images, weight, bias, *geometry)
    cudnn: Any = (False, torch.are_deterministic_algorithms_enabled(), True, False)
    return torch._convolution(images, weight, bias, *geometry, *cudnn)


def below_autograd() -> Any:
    """A context that skips the bookkeeping of views and in-place ops."""
    return getattr(_C, "_AutoDispatchBelowADInplaceOrView", torch.no_grad)()


def attention_by_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """``scaled_dot_product_attention`` in ops that autograd can differentiate twice."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    math = torch.ops.aten._scaled_dot_product_attention_math.default
    return math(query, key, value, attn_mask, *args, **kwargs)[0]


def version(tensor: Tensor) -> int:
    """How often its memory has been written to."""
    return 0 if tensor.is_inference() else tensor._version


def is_composite(op: OpOverload) -> bool:
    return op.namespace != "prim" and op._can_decompose()


# The state of this thread


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    try:
        return _C._current_graph_task_id()
    except AttributeError:
        return -1


def any_autocast() -> bool:
    try:
        return _C._is_any_autocast_enabled()
    except AttributeError:
        return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def saved_tensor_hooks() -> Any:
    """The innermost pair of them, or None."""
    try:
        return _C._autograd._top_saved_tensors_default_hooks(True)
    except AttributeError:
        return None


def suspend_saved_tensor_hooks(stack: ExitStack) -> None:
    """Until ``stack`` closes."""
    while hooks := saved_tensor_hooks():
        _C._autograd._pop_saved_tensors_default_hooks()
        stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)


def in_custom_function() -> bool:
    """Whether this is the forward pass of an autograd Function, or else inference mode."""
    return not getattr(_C, "_is_fwd_grad_enabled", lambda: True)()


def sets_grad_mode(function: Any) -> bool:
    return getattr(function, "__name__", None) == "_set_grad_enabled"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Unlike torch's own, entering it sets no flag that other threads see."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports TorchDynamo, which takes seconds

    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _python_dispatch._pop_mode()


def mode_depths() -> tuple[int, int]:
    """How many function modes and dispatch modes are active."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


def leave_modes(function_depth: int, dispatch_depth: int) -> None:
    """Leave those that were entered since ``mode_depths`` gave these numbers."""
    while mode_depths()[0] > function_depth:
        torch.overrides._pop_mode()
    while mode_depths()[1] > dispatch_depth:
        _python_dispatch._pop_mode()


def outside_modes() -> ExitStack:
    """A context in which no mode of this thread is active."""
    with ExitStack() as stack:
        while mode_depths()[0]:
            stack.callback(torch.overrides._push_mode, torch.overrides._pop_mode())
        stack.enter_context(_python_dispatch._disable_current_modes())
        return stack.pop_all()


def is_fake(value: Any) -> bool:
    return torch._subclasses.fake_tensor.is_fake(value)


def real_tensors() -> Any:
    """A context in which new tensors have values, also while a program is exported."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def trace_symbolically(function: Callable[..., Any], *inputs: Any) -> Any:
    """The ops of ``function``, as a graph module for inputs of any size."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*inputs)


# The state of the process

MODULE_CALL = "_call_impl"  # Every call of a module passes through this method.


def compiler_stance() -> tuple[Any, str, Any] | None:
    """Where ``torch.compile`` keeps its stance and the eager one, or None if it is not in use."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    stance = getattr(frames, "DynamoStance", None)
    return stance and (frames, "_stance", stance("force_eager"))


def float32_precision(backend: str, op: str) -> str:
    try:
        return _C._get_fp32_precision_getter(backend, op)
    except AttributeError:
        owner = "cudnn" if backend == "cuda" and op != "matmul" else backend
        return getattr(getattr(torch.backends, owner), op).fp32_precision


def global_forward_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


# Modules

# The tables that every module has. Most are empty.
MODULE_TABLES = frozenset(k for k, v in vars(nn.Module()).items() if isinstance(v, dict | set))
PARAMETRIZATION_CACHE = "_cache_enabled"  # the global of ``parametrize`` that says if it is on


def forward_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._forward_hooks


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


class PreparesLoading(nn.Module):
    """A module that sees a ``state_dict`` first. A registered hook would miss old pickles."""

    def _prepare_loading(self, state: dict[str, Any], prefix: str) -> None:
        """``state`` is torch's own copy of the dict, so entries may be added."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._prepare_loading(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside, if this is a wrapper from ``torch.compile`` or for data parallelism."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module
    children = vars(module).get("_modules")
    return children.get("_orig_mod") if isinstance(children, dict) else None


def strip_for_evaluation(state: dict[str, Any]) -> None:
    """Take backward hooks and compiled code out of the attributes of a module's copy."""
    state.update(_backward_hooks={}, _backward_pre_hooks={}, _compiled_call_impl=None)


def forget_parametrized(modules: Container[int]) -> None:
    """Drop what ``parametrize.cached`` holds for the modules with these ids."""
    cache = getattr(nn.utils.parametrize, "_cache", {})
    for key in [key for key in list(cache) if key[0] in modules]:
        del cache[key]
