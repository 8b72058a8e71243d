"""One pass of a user's model: on stand-ins, in eval mode, and with no effect on the model."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..._common.torch_private import MODULE_CALL
from ..errors import ModelError
from .differentiable import Differentiable
from .interrupts import deferring_interrupts
from .shield import Shield, Substitutes
from .stand_ins import StandIns
from .switches import attribute, eager, hold, restoring
from .user_rules import EQUIVALENTS
from .watch import Watch

_thread = threading.local()


class Sandbox:
    """Serves one call of ``run``.

    Args:
        watch: Sees the ops.
        rewrite: Whether the model runs in ops that autograd can differentiate twice.
        equivalents: Whether modules and Functions that have a user's rule run that.
    """

    def __init__(
        self, watch: Watch | None = None, rewrite: bool = True, equivalents: bool = False
    ) -> None:
        self.watch = watch or Watch()
        self.stand_ins = StandIns()
        self.shield = Shield(self.watch)
        self.modes: list[Any] = []  # further function modes, which see each call first
        self.applied = False  # whether an autograd Function has been called
        self._equivalents = EQUIVALENTS if equivalents else {}
        self._rewrite = rewrite
        self._differentiable: Differentiable | None = None

    def stand_in(self, value: Any, stray: bool = False) -> Any:
        known = len(self.stand_ins.modules)
        stand_in = self.stand_ins.of_stray(value) if stray else self.stand_ins.of(value)
        for module in self.stand_ins.modules[known:]:
            if isinstance(module, nn.TransformerEncoder):  # It would read the mask into Python.
                module.use_nested_tensor = False
            if (equivalent := self._equivalents.get(type(module))) is not None:
                vars(module)["forward"] = functools.partial(equivalent, module)
        return stand_in

    def run(self, prepare: Callable[[], Callable[[], Any]], substitutes: Substitutes | None) -> Any:
        """Call what ``prepare`` returns.

        ``watch`` sees both calls, but only the second reads ``substitutes``.
        """

        def enter_and_call() -> Any:
            hold(_MODULE_CALLS, _FUNCTION_CALLS, *eager())
            self.watch.__enter__()
            call = prepare()
            self.shield.substitutes = substitutes
            self.shield.__enter__()
            if self._rewrite:
                self._differentiable = Differentiable().__enter__()
            for mode in self.modes:
                mode.__enter__()
            return call()

        outer = getattr(_thread, "sandbox", None)
        try:
            _thread.sandbox = self
            return deferring_interrupts(restoring, enter_and_call)
        finally:
            _thread.sandbox = outer
            self.stand_ins.release()

    def redirect(self, module: nn.Module) -> nn.Module:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise ModelError(
                f"The model's {type(module).__name__} has no weights yet. Call the model once "
                "first."
            )
        return self.stand_in(module, stray=True)

    def apply(self, function: type, usual: Any, args: Any, kwargs: Any) -> Any:
        self.applied = True
        if (equivalent := self._equivalents.get(function)) is not None:
            return equivalent(*args, **kwargs)
        if self._differentiable is None:
            return usual(*args, **kwargs)
        return self._differentiable.apply(usual, args, kwargs)


def _redirecting(usual: Any) -> Any:
    """A module that the model reaches by a path that has no stand-in gets one when it is called."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sandbox = getattr(_thread, "sandbox", None)
        return usual(module if sandbox is None else sandbox.redirect(module), *args, **kwargs)

    return call


def _applying(usual: Any) -> Any:
    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, bound = getattr(_thread, "sandbox", None), usual.__get__(None, function)
        if sandbox is None:
            return bound(*args, **kwargs)
        return sandbox.apply(function, bound, args, kwargs)

    return classmethod(apply)


# torch has no hook that can replace either call. Other threads pass straight through these.
_MODULE_CALLS = attribute(nn.Module, MODULE_CALL, _redirecting)
_FUNCTION_CALLS = attribute(torch.autograd.Function, "apply", _applying)
