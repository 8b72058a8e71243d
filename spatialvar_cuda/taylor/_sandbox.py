"""Runs a user's model in eval mode and leaves it as it was."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.lazy import LazyModuleMixin

from ._errors import ModelError
from ._shield import Shield

Model = Callable[..., Any]

_LOCK = threading.RLock()  # the sandbox saves and restores process-wide switches


def unwrap(model: Model) -> Model:
    """The module inside ``torch.compile`` and data-parallel wrappers."""
    while isinstance(model, nn.Module):
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod") if _is_plain(model) else None) is not None:
            model = inner
        else:
            break
    return model


def _is_plain(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def submodules(model: Model) -> list[nn.Module]:
    """All modules of a module, or of the module that a bound method belongs to."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Put ``model`` in eval mode, then give every submodule its own mode back."""
    training = [module for module in submodules(model) if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def sandbox(model: Model, on_entry: Callable[[nn.Module], None] | None = None) -> Iterator[None]:
    """Eval mode for every module that gets called, on ops that autograd can differentiate twice.

    Afterwards each module has the attributes and buffers that it had before, so what a forward
    pass stores (a cached activation, a counter) is not overwritten by the engine's own passes.
    ``on_entry`` sees each module once, and whatever it sets on the module is undone too.
    """
    thread = threading.get_ident()
    seen: set[int] = set()
    with _LOCK, ExitStack() as stack, Shield() as shield:

        def switch_off(library: str) -> None:
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch._C, f"_get_{library}_enabled")())
            switch(False)

        def enter(root: Model, *_: Any) -> None:
            if id(root) in seen or threading.get_ident() != thread:
                return
            for module in submodules(root):
                if id(module) not in seen:
                    seen.add(id(module))
                    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
                        raise ModelError(
                            f"The model's {type(module).__name__} has no weights yet. Call the "
                            "model once first."
                        )
                    if _is_plain(module):
                        for state in (vars(module), module._buffers):
                            stack.callback(_restore, state, dict(state))
                        shield.buffers.update(map(id, module._buffers.values()))
                    else:
                        stack.callback(setattr, module, "training", module.training)
                    module.training = False
                    if isinstance(module, nn.RNNBase):
                        switch_off("mkldnn")  # its recurrent kernels are opaque too
                    if on_entry is not None:
                        on_entry(module)

        enter(model)
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules and not torch.compiler.is_exporting():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN's convolutions round to TF32, and its recurrent kernels are opaque.
        switch_off("cudnn")
        yield


def _restore(state: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in state.keys() - saved.keys():
        del state[name]
    state.update(saved)


@dataclass
class Capture:
    """What the submodule named by ``at`` returned."""

    point: Tensor = None  # type: ignore[assignment]


@contextmanager
def capture_point(
    model: Model, at: str, replace: Callable[[Tensor], Tensor] | None = None
) -> Iterator[Capture]:
    """Keep a copy of the output of submodule ``at`` during one call of ``model``.

    With ``replace``, the point is ``replace(output)`` and the model goes on with a copy of that.
    """
    seen = Capture()

    def hook(module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(f"at={at!r} must return one floating-point tensor, got {found}.")
        if seen.point is not None:
            raise ValueError(f"at={at!r} must run once per call of the model, but it ran again.")
        if replace is None:
            seen.point = output.clone()
            return None
        seen.point = replace(output)
        return seen.point.clone()

    handle = _find(model, at).register_forward_hook(hook)
    try:
        yield seen
    finally:
        handle.remove()
    if seen.point is None:
        raise ValueError(f"at={at!r} must run once per call of the model, but it did not run.")


def _find(model: Model, at: str) -> nn.Module:
    inner = unwrap(model)
    owner = getattr(inner, "__self__", inner)
    if not isinstance(owner, nn.Module):
        raise TypeError(f"at={at!r} names a submodule, so model must be a torch.nn.Module.")
    try:
        return owner.get_submodule(at)
    except AttributeError as error:
        raise ValueError(f"at={at!r} must name a submodule of the model: {error}.") from None
