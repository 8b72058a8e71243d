"""Turns one run of a model on one sample into a graph of rules.

Recording happens below autograd, where modules, methods and operators have become a few hundred
ATen ops. With one sample no rule needs to know where the batch axis went.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._common.autograd_graph import autograd_nodes
from ..._common.torch_private import OpOverload, backward_pass, is_composite, schema
from ..errors import ModelError, Unsupported, disconnected
from ..graph.nodes import Call, Detach, Missing, Node, Pick, Point, Source, Template, Upload
from ..graph.program import Program, ancestors
from ..graph.rules.decompositions import DECOMPOSITIONS, FUSED_CELLS
from ..graph.rules.shapes import expand, reshape
from ..graph.rules.table import build
from .aliases import Aliases
from .escapes import Escapes, current_line
from .frontier import Frontier, Outsiders
from .problem import Problem
from .sandbox import Sandbox
from .user_rules import EQUIVALENTS
from .watch import (
    FILLS,
    Watch,
    bind,
    custom_functions,
    function_name,
    reveals,
    tensors_in,
)

aten = torch.ops.aten

_HIDDEN = "part of it runs outside PyTorch's dispatcher"
_COPIES = frozenset({"_to_copy", "copy", "copy_"})


def record(problem: Problem, frontier: Frontier | None = None) -> Program:
    """Record the model on its first sample. Raises ``Unsupported`` if that cannot be done.

    With a ``frontier``, recording starts at the point.
    """
    one = problem.first_sample()
    recorder = _Recorder(one.x.device, frontier)
    for position, value in enumerate(one.arguments if frontier is None else ()):
        if isinstance(value, Tensor) and value.layout is not torch.strided:
            raise Unsupported("there are no rules for sparse tensors")
        if isinstance(value, Tensor):
            source = Source(value, position, one.per_sample[position])
            recorder.aliases.bind(value, source, owned=False)

    sandbox = Sandbox(recorder, equivalents=True)
    sandbox.modes.append(Escapes(recorder.reveal))
    try:
        with torch.enable_grad():
            _, mean = one.run(recorder.begin, sandbox)
        output = recorder.read(mean)
    except ModelError:
        raise
    except Exception as error:
        # If the fault is the model's own, the fallback meets it again on the real batch.
        cause = recorder.obstacle or f"running it on one sample raised {error!r}"
        raise Unsupported(cause) from error
    for module in sandbox.stand_ins.modules:
        if isinstance(module, torch.jit.ScriptModule):
            raise Unsupported(f"{module.original_name} is a TorchScript module")
    if sandbox.shield.shadows:
        raise Unsupported("it changes one of its own tensors in place, in eval mode")
    for node in custom_functions(mean):
        raise Unsupported(f"it uses {function_name(node)}, a custom autograd Function")
    if recorder.obstacle:
        raise Unsupported(recorder.obstacle)
    nodes = ancestors(output)
    for node in nodes:
        if isinstance(node, Missing):
            raise Unsupported(f"there is no rule for {node.op} as it is used here")
        if isinstance(node, Source) and node.tensor is not None and recorder.follows(node.tensor):
            raise Unsupported(_HIDDEN)
    if not output.live:
        raise disconnected(problem.at)
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module in sandbox.stand_ins.modules)
    uses_cudnn = one.x.is_cuda and (recorder.convolves or recurrent)
    output = reshape(output, (output.size,))
    return Program(output, recorder.dtypes, recorder.repeatable, uses_cudnn)


class _Recorder(Watch):
    """An obstacle is noted, not raised, so that the model cannot catch it."""

    is_recorder = True  # Some rewrites serve only the slow path.

    def __init__(self, device: torch.device, frontier: Frontier | None) -> None:
        super().__init__()
        self.frontier, self.outsiders = frontier, Outsiders()
        self.waiting = frontier is not None  # for the point
        self.aliases = Aliases()
        self.device = device
        self.dtypes: set[torch.dtype] = set()  # of live tensors
        self.obstacle: str | None = None
        self.repeatable = True  # False once Python has seen the value of a weight
        self.convolves = False
        self._decomposing = False
        self._task = backward_pass()  # the caller may be in a backward pass
        self.point: Tensor | None = None

    def decline(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def begin(self, tensor: Tensor) -> Tensor:
        """Make ``tensor`` the point of expansion."""
        if self.waiting:
            self.waiting = False
            self.outsiders.made(tensor)
            self._adopt(tensor)
        self.point = tensor.detach().clone().requires_grad_()
        if not self.obstacle:
            self.aliases.write(self.point, Point(self.read(tensor)))
            self.dtypes.add(tensor.dtype)
        return self.point.clone()

    def _adopt(self, tensor: Tensor) -> None:
        """``tensor`` was made before the point, and is read for the first time."""
        assert self.frontier is not None
        if self.follows(tensor):
            self.decline(_HIDDEN)
        try:
            self.aliases.bind(tensor, Source(tensor, *self.frontier.match(tensor)), owned=False)
        except Unsupported as reason:
            self.decline(str(reason))

    def follows(self, tensor: Tensor) -> bool:
        """Whether autograd knows ``tensor`` to depend on the point."""
        leaves = (getattr(node, "variable", None) for node in autograd_nodes(tensor))
        return self.point is not None and any(leaf is self.point for leaf in leaves)

    def read(self, tensor: Tensor) -> Node:
        node = self.aliases.read(tensor)
        if node is None:
            node = Source(tensor)
            self.aliases.bind(tensor, node, owned=False)
        if self._decomposing or not node.dtype.is_floating_point:
            return node
        return Detach(node) if node.live and not tensor.requires_grad else node

    def reveal(self, tensor: Tensor, how: object) -> None:
        """The values of ``tensor`` reach Python, where they may steer the model."""
        self.repeatable = False
        if not (self.waiting or self.obstacle or self.read(tensor).constant):
            where = f"{how}, at {current_line()}"
            self.decline(f"it reads values that depend on its input into Python ({where})")

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._decomposing and is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        self.convolves |= op is aten.convolution.default
        if self.waiting:
            return op(*args, **kwargs)
        if self.frontier is not None and not self._decomposing:
            for tensor in self.outsiders.among(self, op, args, kwargs):
                self._adopt(tensor)
        result = self._run(op, args, kwargs)
        if self.frontier is not None:
            self.outsiders.made(result)
        return result

    def _run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if backward_pass() != self._task:
            self.decline("it calls autograd itself")
        if op is aten.lift_fresh.default:
            self.aliases.bind(args[0], Source(args[0].clone(), literal=True))
        if self.obstacle or op is aten.lift_fresh.default or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        given = bind(op, args, kwargs)
        named = {name: self._nodes(value) for name, value in given.items()}
        result = op(*args, **kwargs)
        try:
            self._note(op, given, named, result)
        except Unsupported as reason:
            self.decline(str(reason))
        return result

    def _nodes(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._nodes(item) for item in value]
        return self.read(value) if isinstance(value, Tensor) else value

    def _note(
        self, op: OpOverload, given: dict[str, Any], named: dict[str, Any], result: Any
    ) -> None:
        results = list(tensors_in(result))
        if reveals(op, result):
            for tensor in tensors_in(list(given.values())):
                self.reveal(tensor, op)
        if not results:
            return
        in_place = op.overloadpacket.__name__.endswith("_") and schema(op).is_mutable
        if in_place:
            packet = getattr(
                getattr(torch.ops, op.namespace), op.overloadpacket.__name__[:-1], None
            )
            functional = _same_arguments(packet, op)
        else:
            functional = op
        if functional is None or (schema(functional).is_mutable and "rrelu" not in op.__name__):
            raise Unsupported(f"there is no rule for {op}, which writes to its arguments")

        if not results[0].is_cpu:
            named = _on_device(op, given, named, results[0].device)
        nodes = self._translate(functional, given, named, results)
        if op.is_view and op is not aten.detach.default and self.aliases.is_patched(results[0]):
            # Reading just these elements keeps a loop that fills a buffer linear in its length.
            pairs = zip(nodes, results, strict=True)
            nodes = [self.aliases.view(view) if node.live else node for node, view in pairs]
        for node, tensor in zip(nodes, results, strict=True):
            if node.live:
                self.dtypes.add(tensor.dtype)
                if tensor.device != self.device:
                    raise Unsupported("it moves values between devices")
            if not in_place or torch.Tag.inplace_view in op.tags:
                self.aliases.bind(tensor, node)
                continue
            untracked = self.aliases.holds_live(tensor) and not tensor.requires_grad
            if untracked and self.aliases.view(tensor).live:
                raise Unsupported(f"it changes a tensor behind autograd's back ({op})")
            self.aliases.write(tensor, node)

    def _translate(
        self, op: OpOverload, given: dict[str, Any], named: dict[str, Any], results: list[Tensor]
    ) -> Sequence[Node]:
        """One node for each of ``results``."""
        name, first = op.overloadpacket.__name__ if op.namespace == "aten" else "", results[0]
        if name in ("copy", "fill") and isinstance(
            source := named.get("src", named.get("value")), Node
        ):
            if not (source.live and first.is_floating_point()):
                options = {"dtype": first.dtype, "device": first.device}
                cast = bind(aten._to_copy.default, (source,), options)
                source = Call(Template(aten._to_copy.default, cast), source.shape, first.dtype)
            return [
                expand(
                    reshape(source, source.shape[max(len(source.shape) - first.ndim, 0) :]),
                    first.shape,
                )
            ]
        if name in FILLS or not first.numel() and len(results) == 1:
            fill = named.get(FILLS.get(name, ""), FILLS.get(name, 0))
            options = {"dtype": first.dtype, "device": first.device}
            full = Template(
                aten.full.default, bind(aten.full.default, (list(first.shape), fill), options)
            )
            return [Call(full, first.shape, first.dtype)]
        if name == "as_strided" and self.aliases.holds_live(first):
            return [
                self.aliases.view(first) if named["self"].live else Detach(self.aliases.view(first))
            ]

        if op in EQUIVALENTS:
            keywords = {a.name: given.pop(a.name) for a in schema(op).arguments if a.kwarg_only}
            return self._decompose(
                op, lambda: EQUIVALENTS[op](*given.values(), **keywords), results
            )
        template = Template(op, named)
        live = any(node.live for node in template.nodes) and first.is_floating_point()
        if (masks := _masks(given)) and _is_masked_fill(name, given):
            x, value = given["self"], given["values"].reshape(())
            mask = masks[0][(..., *[None] * (x.ndim - masks[0].ndim))]
            return self._decompose(op, lambda: torch.where(mask.to(x.device), value, x), results)
        # The shape of these results depends on values.
        dynamic = torch.Tag.dynamic_output_shape in op.tags and name != "index"
        for tensor in tensors_in(list(given.values())) if dynamic else masks:
            self.reveal(tensor, op)

        if (node := build(op, named, first)) is not None:
            others = self._hold_fixed(template, results)[1:] if len(results) > 1 else []
            return [node, *([Missing(op, other) for other in results[1:]] if live else others)]
        fixed = self._hold_fixed(template, results)
        if not live and name not in FUSED_CELLS:
            return fixed
        nodes: Sequence[Node] = [Missing(op, result) for result in results]
        if name in DECOMPOSITIONS:
            nodes = self._decompose(op, lambda: DECOMPOSITIONS[name](op, *given.values()), results)
        return [
            a if r.is_floating_point() else b for a, b, r in zip(nodes, fixed, results, strict=True)
        ]

    def _hold_fixed(self, template: Template, results: list[Tensor]) -> list[Node]:
        returns = schema(template.op).returns
        if any(node.live for node in template.nodes) and results[0].is_complex():
            raise Unsupported(f"there are no rules for complex numbers ({template.op})")
        if len(returns) == 1 and isinstance(returns[0].type, torch.TensorType):
            return [Call(template, results[0].shape, results[0].dtype)]
        call = Call(template, (sum(result.numel() for result in results),), results[0].dtype)
        return [Pick(call, index, result) for index, result in enumerate(results)]

    def _decompose(self, op: OpOverload, run: Any, results: list[Tensor]) -> list[Node]:
        """The nodes of ``run()``, which computes the leading ``results`` another way."""
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                parts = list(tensors_in(run()))
            pairs = zip(parts, results, strict=False)
            nodes = [reshape(self.read(part), result.shape) for part, result in pairs]
        finally:
            self._decomposing = outer
        return nodes + [Missing(op, result) for result in results[len(nodes) :]]


def _on_device(
    op: OpOverload, given: dict[str, Any], named: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """``named``, with each CPU operand that torch would fetch for a GPU op already fetched.

    Those are single numbers, indices and the source of a copy. A replay gives the first a batch
    axis, with which torch refuses them, and would wait for the others on every call.
    """
    copies = op.overloadpacket.__name__ in _COPIES

    def fetch(name: str, tensor: Any, node: Any) -> Any:
        if isinstance(node, list):
            return [fetch(name, *pair) for pair in zip(tensor, node, strict=True)]
        if not isinstance(node, Node) or node.live or not tensor.is_cpu:
            return node
        if tensor.ndim and name != "indices" and not copies:
            return node
        upload = Upload(node, device)
        if all(source.literal for source in ancestors(node) if isinstance(source, Source)):
            return Source(upload.value(tensor.detach()), literal=True)
        return upload

    return {name: fetch(name, given[name], node) for name, node in named.items()}


def _same_arguments(packet: Any, op: OpOverload) -> OpOverload | None:
    """The overload in ``packet`` that takes the arguments of ``op``."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema(overload).arguments]

    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((other for other in overloads if signature(other) == signature(op)), None)


def _masks(given: dict[str, Any]) -> list[Tensor]:
    """The boolean tensors among the indices of ``x[...]``."""
    indices = given.get("indices") if isinstance(given.get("indices"), list | tuple) else ()
    return [index for index in tensors_in(indices) if index.dtype in (torch.bool, torch.uint8)]


def _is_masked_fill(name: str, given: dict[str, Any]) -> bool:
    """Whether this is ``x[mask] = number``."""
    if name != "index_put" or given["accumulate"]:
        return False
    return len(given["indices"]) == 1 and given["values"].numel() == 1
