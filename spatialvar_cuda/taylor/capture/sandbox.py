"""Runs a user's model in eval mode and leaves it as it was."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as hooks
from torch.nn.modules.lazy import LazyModuleMixin

from ..._common.torch_private import exporting
from ..errors import ModelError
from .holdings import Holdings
from .shield import Shield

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


def _overrides_train(module: nn.Module) -> bool:
    return _is_plain(module) and type(module).train is not nn.Module.train


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Put ``model`` in eval mode, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in submodules(model)]
    special = [module for module, training in modes if training and _overrides_train(module)]
    try:
        for module in special:
            module.train(False)
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module in special:
            module.train(True)
        for module, training in modes:
            module.training = training


@contextmanager
def sandbox(model: Model, on_entry: Callable[[nn.Module], None] | None = None) -> Iterator[None]:
    """Eval mode for every module that gets called, on ops that autograd can differentiate twice.

    Afterwards the model's attributes, containers and tensors are as they were before.
    ``on_entry`` sees each module once, and whatever it sets on the module is undone too.
    """
    thread, holdings = threading.get_ident(), Holdings()
    with _LOCK, ExitStack() as stack, Shield() as shield:

        def switch_off(library: str) -> None:
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch._C, f"_get_{library}_enabled")())
            switch(False)

        def enter(root: Any) -> None:
            known = len(holdings.tensors)
            modules = holdings.add(root)
            shield.protect(holdings.tensors[known:])
            for module in modules:
                if not _is_plain(module):
                    stack.callback(setattr, module, "training", module.training)
            _to_eval(modules, shield)
            for module in modules if on_entry else ():
                on_entry(module)  # type: ignore[misc]
            if any(isinstance(module, nn.RNNBase) for module in modules):
                switch_off("mkldnn")  # its recurrent kernels are opaque too

        def before_call(module: nn.Module, *_: Any) -> None:
            if threading.get_ident() != thread:
                return
            if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
                raise ModelError(
                    f"The model's {type(module).__name__} has no weights yet. Call the model once "
                    "first."
                )
            if module not in holdings:
                enter(module)

        stack.callback(holdings.restore)
        enter(
            [
                model,
                *hooks._global_forward_hooks.values(),
                *hooks._global_forward_pre_hooks.values(),
            ]
        )
        stack.enter_context(hooks.register_module_forward_pre_hook(before_call))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules and not exporting():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN's convolutions round to TF32, and its recurrent kernels are opaque.
        switch_off("cudnn")
        yield


def _to_eval(modules: list[nn.Module], shield: Shield) -> None:
    for module in modules:
        if module.training and _overrides_train(module):
            before, writes = Holdings(), shield.writes
            before.add(module)
            module.train(False)
            # Some layers merge their weights here. A recording must read the unmerged ones.
            if shield.writes != writes:
                shield.undo()
                before.restore()
    for module in modules:
        module.training = False
        for name in ("_backward_hooks", "_backward_pre_hooks"):  # these are for training
            if vars(module).get(name):
                vars(module)[name] = OrderedDict()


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
