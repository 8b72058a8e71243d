"""Makes a running model one that autograd can differentiate twice, from end to end."""

import types
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.torch_private import (
    attention_by_parts,
    in_custom_function,
    saved_tensor_hooks,
    sets_grad_mode,
    suspend_saved_tensor_hooks,
)
from ..errors import ModelError
from ..graph.rules.rewrites import REWRITES
from .repeats import Repeats
from .shield import map_operands
from .watch import tensors_in

# These compute nothing, and some of them refuse a tensor whose gradient is being taken.
_AS_THEY_ARE = frozenset({"__set__", "requires_grad_", "numpy", "__array__", "__deepcopy__"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "__lt__", "__le__", "__gt__", "__ge__"})


class Differentiable(TorchFunctionMode):
    """``no_grad`` says what to train, not what the function is, so derivatives pass through it.

    The exception is a single number that the model has branched on, such as a solver's error
    estimate: a step size that follows from it under ``no_grad`` is no part of the solution.

    While any function mode is active, torch's Transformer layers also leave their fused path.
    """

    def __init__(self) -> None:
        super().__init__()
        self._differentiating, self._in_function = torch.is_grad_enabled(), False
        self._no_grad = False  # as the model last set it
        self._repeats = Repeats()
        self._results: dict[int, Tensor] = {}  # of rewrites
        self._compared = WeakIdKeyDictionary()  # the operands of each comparison of two numbers
        self._controls = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name == "__bool__":
            self._controls.update(dict.fromkeys(self._compared.get(args[0], ())))
        if sets_grad_mode(func) and not in_custom_function():
            self._no_grad = not args[0]
        elif self._differentiating and self._no_grad and not self._in_function:
            _refuse_hidden_function(args)
        if self._in_function or sets_grad_mode(func) or name in _AS_THEY_ARE:
            return func(*args, **(kwargs or {}))
        if func is F.multi_head_attention_forward:  # so that the calls inside it come here too
            with self:
                return _unchecked(func)(*args, **(kwargs or {}))
        result = self._run(self._rewritten, (func, *args), kwargs)
        if name in _COMPARISONS and isinstance(result, Tensor) and not result.ndim:
            self._compared[result] = list(tensors_in(args))
        return result

    def apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call the ``apply`` of an autograd Function, whose forward pass needs no graph."""
        if self._in_function:
            return function(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                self._in_function = True
                return function(*args, **kwargs)
            finally:
                self._in_function = False

        return self._run(call, args, kwargs)

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        frozen = self._differentiating and not torch.is_grad_enabled()
        if not (frozen or saved_tensor_hooks()):
            args, kwargs = map_operands(_thawed, args, kwargs)
            return function(*args, **kwargs)
        with ExitStack() as stack:
            if frozen:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            suspend_saved_tensor_hooks(stack)  # or a checkpoint would run outside the sandbox
            args, kwargs = map_operands(self._held if frozen else _thawed, args, kwargs)
            if not frozen or not isinstance(kwargs.get("out"), Tensor):
                return function(*args, **kwargs)
            out = kwargs.pop("out")  # autograd refuses it
            result = function(*args, **kwargs)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    def _rewritten(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func is F.scaled_dot_product_attention:
            return attention_by_parts(*args, **kwargs)
        number = self._repeats.number(func, args, kwargs)
        if (result := self._results.get(number)) is not None:
            result = result.clone()
        elif func not in REWRITES or (result := REWRITES[func](*args, **kwargs)) is NotImplemented:
            result = func(*args, **kwargs)
        elif isinstance(result, Tensor) and not any(result is arg for arg in args):
            self._results[number], result = result, result.clone()
        self._repeats.note(result, number)
        return result

    def _held(self, tensor: Tensor) -> Tensor:
        """A weight that is used under ``no_grad`` gets no gradient through the terms either."""
        fixed = tensor.requires_grad and (tensor.is_leaf or tensor in self._controls)
        return _thawed(tensor.detach() if fixed else tensor)


def _refuse_hidden_function(args: Any) -> None:
    """Its ``apply`` was looked up before the sandbox opened, so autograd takes no note of it."""
    inside = in_custom_function() and not torch.is_inference_mode_enabled()
    if inside and any(tensor.grad_fn is not None for tensor in tensors_in(args)):
        raise ModelError(
            "The model calls a custom autograd Function under no_grad, where its derivatives would "
            "be lost. Call it as Function.apply(...), or detach its input."
        )


def _thawed(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was made under ``inference_mode``."""
    return tensor.clone() if tensor.is_inference() else tensor


def _unchecked(function: Any) -> Any:
    """One of torch's Python functions, which does not hand itself to a function mode."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)
