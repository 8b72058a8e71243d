"""A recorded model: its nodes in order, and the pass that computes their values."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._common.lazy import cached_property
from .kinks import kinked, silence
from .nodes import Curved, Detach, Node, Point, Source
from .roots import curved_roots, faulty_rows
from .rules.pointwise import Pointwise
from .rules.shapes import Rearrange
from .rules.squares import is_square_root

States = dict[Node, Any]
_HALVES = (torch.float16, torch.bfloat16)


def ancestors(*outputs: Node, live: bool = False, stop: Node | None = None) -> list[Node]:
    """``outputs`` and all that they depend on, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and (node.live or not live):
            seen.add(node)
            stack.append((node, True))
            if node is not stop:
                stack.extend((source, False) for source in reversed(node.inputs))
    return order


def last_uses(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each of ``nodes``, those of its inputs that no later one reads."""
    last = {source: node for node in nodes for source in node.inputs}
    spent: dict[Node, list[Node]] = {node: [] for node in nodes}
    for source, node in last.items():
        if source in spent:
            spent[node].append(source)
    return spent


def peak_width(nodes: Sequence[Node]) -> int:
    """The most numbers that a pass over ``nodes`` holds at once, temporaries included."""
    spent, held, peak = last_uses(nodes), 0, 0
    for node in nodes:
        held += node.size
        operands = sum(source.size for source in node.inputs if source in spent)
        peak = max(peak, held + node.size + operands + node.scratch)
        held -= sum(source.size for source in spent[node])
    return peak


class Section:
    """The live nodes from ``start``, through which all derivatives flow, to ``end``."""

    def __init__(self, start: Node, end: Node) -> None:
        self.start, self.end = start, end
        self.nodes = ancestors(end, live=True, stop=start)
        self.spent = last_uses(self.nodes)
        self.curved = [node for node in self.nodes if isinstance(node, Curved) and node.curved]
        if start in self.curved:
            self.curved.remove(start)
        self.uses_autograd = any(node.uses_autograd for node in self.nodes)

    @cached_property
    def feeding(self) -> list[Node]:
        """The curved nodes, and those that their tangents come through."""
        wanted = set(ancestors(*self.curved, live=True, stop=self.start))
        return [node for node in self.nodes if node in wanted]

    @cached_property
    def feeding_spent(self) -> dict[Node, list[Node]]:
        return last_uses(self.feeding)

    @cached_property
    def width(self) -> int:
        return peak_width(self.nodes)


class Program:
    """The graph behind ``output``.

    Attributes:
        dtype: That of all live values: the widest that the model uses, and at least float32.
        precision: The narrowest that the model uses.
        repeatable: False if the graph depends on the values of weights.
        uses_cudnn: Whether the model's own pass may go through cuDNN.
        gpu_literals: The tensors on a GPU that it alone keeps alive.
        kinked: The nodes that need care at a kink, which the fused executor does not take.
        plans: The planner's cache.
    """

    def __init__(
        self, output: Node, dtypes: Iterable[torch.dtype], repeatable: bool, uses_cudnn: bool
    ) -> None:
        self.nodes = ancestors(output)
        self.sources = [node for node in self.nodes if isinstance(node, Source)]
        self.point = next(node for node in self.nodes if isinstance(node, Point))
        self.output = output
        self.section = Section(self.point, output)
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        self.repeatable, self.uses_cudnn = repeatable, uses_cudnn
        literals = [node.read(()) for node in self.sources if node.literal]
        self.gpu_literals = [tensor for tensor in literals if tensor.is_cuda]
        self._poles, self._roots = kinked(self.section.nodes), curved_roots(self.section.nodes)
        self.kinked = [*self._poles, *self._roots]
        self.plans: dict[Any, Any] = {}
        self._spent = last_uses(self.nodes)

    @property
    def weights(self) -> list[Tensor]:
        """The user's tensors that it reads live."""
        return [s.tensor for s in self.sources if s.tensor is not None and not s.literal]

    @cached_property
    def signature(self) -> int:
        """Equal for two recordings that ran the same ops on the same shapes and numbers."""
        place = {node: index for index, node in enumerate(self.nodes)}
        steps = []
        for node in self.nodes:
            template = getattr(node, "template", None)
            call = template and (template.op, repr(template.named))
            steps.append((type(node), call, node.shape, *map(place.get, node.inputs)))
        return hash((self.dtype, *steps))

    @cached_property
    def constant_width(self) -> int:
        """The numbers that ``evaluate`` holds for weights that it computes or widens."""
        made = [
            node
            for node in self.nodes
            if node.constant and not isinstance(node, Source | Rearrange | Detach)
        ]
        used = {n for node in self.section.nodes for n in node.inputs if n.constant}
        kept = sum(n.size for n in used if n.dtype is not self.dtype or n in made)
        passing = [n.size for n in made] + [
            source.size
            for node in self.nodes
            if not (node.live or _looks_up(node))
            for source in node.inputs
            if source.constant and source.dtype in _HALVES
        ]
        return kept + 2 * max(passing, default=0)

    @cached_property
    def value_width(self) -> int:
        """The numbers per sample that ``evaluate`` holds at once, and those that it keeps."""
        varying = [node for node in self.nodes if not node.constant]
        scratch = 4 * max(node.size for node in self.section.nodes)
        return peak_width(varying) + scratch + sum(node.kept for node in self.section.nodes)

    @cached_property
    def neck(self) -> Node | None:
        """The narrowest node that all of the input reaches the rest through, by one linear map."""
        best: Node = self.point
        held: set[Node] = set()
        for node in self.section.nodes:
            if not node.affine:
                break
            held = held.difference(self.section.spent[node]) | {node}
            if len(held) == 1 and node.size < best.size:
                best = node
        return None if best is self.point else best

    def tensors(self, arguments: Sequence[Any]) -> list[Tensor]:
        """The tensor behind each of ``sources``."""
        return [node.read(arguments) for node in self.sources]

    def rows(self, tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
        pairs = zip(self.sources, tensors, strict=True)
        return [tensor if node.constant else tensor[rows] for node, tensor in pairs]

    def evaluate(
        self, tensors: Sequence[Tensor], linearize: bool = True, curved: bool = False
    ) -> tuple[Tensor, States]:
        """The output ``(B, n)``, and the state of each live node's rule.

        With ``curved`` the states are for a Hessian, and are refused if it would be wrong.
        """
        pairs = zip(self.sources, tensors, strict=True)
        values: dict[Node, Any] = {node: node.value(given) for node, given in pairs}
        states: States = {}
        zeros: dict[Pointwise, Tensor] = {}
        for node in self.nodes:
            if node not in values:
                inputs = [values[source] for source in node.inputs]
                if node.live:
                    inputs = [self._cast(tensor) for tensor in inputs]
                    values[node] = self._cast(node.value(*inputs))
                    if linearize:
                        states[node] = node.linearize(inputs, values[node])
                    if linearize and node in self._roots and isinstance(node, Pointwise):
                        zeros[node] = values[node] == 0
                else:
                    if not _looks_up(node):
                        inputs = list(map(widen, inputs, node.inputs))
                    values[node] = widen(node.value(*inputs), node)
                for source in self._spent[node]:
                    del values[source]
        if linearize and self.kinked:
            self._mend(states, zeros, values[self.output], curved)
        return values[self.output], states

    def _mend(
        self, states: States, zeros: dict[Pointwise, Tensor], output: Tensor, curved: bool
    ) -> None:
        for root in filter(is_square_root, zeros):
            states[root] = states[root].where(~zeros[root])
        faulty = faulty_rows(self.section.nodes, zeros, states, output) if curved else None
        silence(self._poles, states, output)
        for root in zeros if faulty is not None else ():
            sound = ~faulty.view(-1, *[1] * len(root.shape))  # type: ignore[union-attr]
            states[root] = states[root].where(sound, torch.nan)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is self.dtype or not tensor.is_floating_point():
            return tensor
        return tensor.to(self.dtype)


def _looks_up(node: Node) -> bool:
    """Whether it picks rows of a table, which may be far larger than they are."""
    op = getattr(getattr(node, "template", None), "op", None)
    return op in (torch.ops.aten.embedding.default, torch.ops.aten.index_select.default)


def widen(value: Any, node: Node) -> Any:
    """A value that is held fixed has the type that the model gave it, but at least float32."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float32 if node.dtype in _HALVES else node.dtype
    return value if value.dtype is dtype else value.to(dtype)
