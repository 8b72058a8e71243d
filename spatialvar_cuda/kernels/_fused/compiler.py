"""Turns instructions into the steps of jets or of a sweep."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum

from .instructions import ABSENT, DENSE_FUNCTIONS, PIECEWISE_LINEAR, Instruction
from .plan import TAKES_ADDEND, ZEROS, Arena, Block, Coefficients, Hessian, Op, Plan, Step

# How a register depends on the input: not at all, with a zero Hessian, or in any way.
Degree = IntEnum("Degree", "CONSTANT FLAT CURVED", start=0)


def degrees(program: Sequence[Instruction]) -> list[Degree]:
    """The degree of every register."""
    found = [Degree.FLAT]
    for instruction in program:
        sources = [found[source] for source in instruction.sources]
        if instruction.op in ("max", "fixed"):
            found.append(Degree.CONSTANT)
        else:
            found.append(Degree.CURVED if _curves(instruction, sources) else max(sources))
    return found


def _curves(instruction: Instruction, sources: Sequence[Degree]) -> bool:
    """Whether the instruction adds curvature of its own."""
    op = instruction.op
    smooth = op == "mul" or (op in DENSE_FUNCTIONS and op not in PIECEWISE_LINEAR)
    return smooth and Degree.CONSTANT not in sources


def compile_plan(
    in_features: int, program: Sequence[Instruction], strategy: str, order: int
) -> Plan:
    return _Compiler(in_features, program, strategy, order).plan


class _Compiler:
    def __init__(self, m: int, program: Sequence[Instruction], strategy: str, order: int) -> None:
        self.degrees = degrees(program)
        self.sizes = [m, *(instruction.size for instruction in program)]
        output = len(program)
        self._prune(program)
        curved = order == 2 and self.degrees[output] is Degree.CURVED
        if strategy == "jets" or self.degrees[output] is Degree.CONSTANT:
            lanes, hessian = 1 + m + curved * m * (m + 1) // 2, Hessian.IN_JETS
        else:
            lanes, hessian = 1 + curved * m, Hessian.CONTRACTED
        self.plan = Plan(m, self.sizes[output], lanes, hessian if curved else Hessian.ZERO)

        self.jets = {0: self._emit(Step(Op.SEED, Block(Arena.JETS, m), integers=(ABSENT,)))}
        self.tables: dict[int, Block] = {}
        self.recipes: dict[int, int] = {}
        for register, instruction in self.program.items():
            self.jets[register] = self._forward(register, instruction)
        if lanes > 1:
            self._emit(Step(Op.JACOBIAN, a=self.jets[output]))
        if hessian is Hessian.CONTRACTED:
            self._sweep(output, Degree.CURVED if curved else Degree.FLAT)
        if lanes == 1:
            self._emit(Step(Op.JACOBIAN, a=self._full_cotangent(0)))
        self._emit(Step(Op.FINISH, a=self.jets[output]))

    def _prune(self, program: Sequence[Instruction]) -> None:
        """Keep what the output needs, and fold each scale that only an activation reads into it."""
        self.uses = Counter([len(program)])
        for register in range(len(program), 0, -1):
            if self.uses[register]:
                self.uses.update(program[register - 1].sources)
        self.program = {r: step for r, step in enumerate(program, 1) if self.uses[r]}
        self.folded: dict[int, Instruction] = {}
        for register, instruction in list(self.program.items()):
            source = instruction.sources[0] if instruction.op in DENSE_FUNCTIONS else 0
            lone = source and self.uses[source] == 1
            if lone and self.program[source].op in ("affine", "batch_norm"):
                self.folded[register] = scale = self.program.pop(source)
                self.program[register] = instruction._replace(sources=scale.sources)

    def _emit(self, step: Step) -> Block:
        self.plan.steps.append(step)
        return step.out

    def _recipe(self, instruction: Instruction) -> int:
        op, size, _, tensors, scalars, _ = instruction
        if op == "affine":
            recipe = Coefficients(size, tensors[0], tensors[1], scalars=scalars)
        else:
            mean, variance, weight, bias = tensors
            recipe = Coefficients(size, weight, bias, mean, variance, eps=scalars[0])
        self.plan.coefficients.append(recipe)
        return len(self.plan.coefficients) - 1

    def _routes(self, origins: Iterable[int], targets: Iterable[int]) -> tuple[int, int]:
        first = len(self.plan.routes)
        self.plan.routes += zip(origins, targets, strict=True)
        return first, len(self.plan.routes) - first

    def _spans(self, sources: Sequence[int]) -> Iterable[tuple[int, range]]:
        """Each source of a concatenation, with the features that it fills."""
        start = 0
        for source in sources:
            yield source, range(start, start + self.sizes[source])
            start += self.sizes[source]

    def _forward(self, register: int, instruction: Instruction) -> Block:
        op, size, sources, tensors, scalars, index = instruction
        out = Block(Arena.JETS, size)
        if op == "fixed":
            return self._emit(Step(Op.SEED, out, integers=tensors))
        a, b = self.jets[sources[0]], self.jets[sources[-1]]
        match op:
            case "linear":
                lanes = self.plan.jet_lanes
                if self.degrees[register] is not Degree.CURVED:
                    lanes = min(lanes, 1 + self.plan.inputs)
                return self._emit(Step(Op.LINEAR, out, a, integers=(*tensors, lanes)))
            case "affine" | "batch_norm":
                self.recipes[register] = self._recipe(instruction)
                return self._emit(Step(Op.SCALE, out, a, integers=(self.recipes[register],)))
            case "add":
                if scalars == (1.0,) and self._add_to_last_step(sources, size):
                    return self.plan.steps[-1].out
                return self._emit(Step(Op.ADD, out, b, addend=a, scalars=scalars))
            case "mul":
                return self._emit(Step(Op.MULTIPLY, out, a, b))
            case "sum":
                return self._emit(Step(Op.SUM, out, a, scalars=scalars))
            case "max":
                return self._emit(Step(Op.MAX, out, a))
            case "gather":
                return self._emit(Step(Op.ROUTE, out, a, integers=self._routes(index, range(size))))
            case "concat":
                joined = ZEROS
                for source, span in self._spans(sources):
                    out, routes = Block(Arena.JETS, size), self._routes(range(len(span)), span)
                    step = Step(Op.ROUTE, out, self.jets[source], addend=joined, integers=routes)
                    joined = self._emit(step)
                return joined
        table = self.tables[register] = Block(Arena.TABLES, size)
        recipe = self._recipe(self.folded[register]) if register in self.folded else ABSENT
        integers = DENSE_FUNCTIONS.index(op), recipe
        return self._emit(Step(Op.ACTIVATE, out, a, table, integers=integers, scalars=scalars))

    def _add_to_last_step(self, sources: Sequence[int], size: int) -> bool:
        """Let the step that makes one term of a sum add the other, which saves a pass."""
        last = self.plan.steps[-1]
        if last.op in TAKES_ADDEND and last.addend is ZEROS and last.out.size == size:
            for term, other in (sources, sources[::-1]):
                if self.jets[term] is last.out and self.uses[term] == 1:
                    last.addend = self.jets[other]
                    return True
        return False

    def _sweep(self, output: int, lowest: Degree) -> None:
        """Pull cotangents back through every register of degree ``lowest`` or more.

        A cotangent of size 1 stands for the same row in every feature of its register.
        """
        self.lowest = lowest
        identity = Step(Op.IDENTITY, Block(Arena.COTANGENTS, self.sizes[output]))
        self.cotangents = {output: self._emit(identity)}
        for register, instruction in reversed(self.program.items()):
            if register not in self.cotangents:
                continue
            sources = instruction.sources
            if lowest is Degree.CURVED and _curves(instruction, [self.degrees[s] for s in sources]):
                jets = sorted((self.jets[s] for s in sources), key=lambda jet: -jet.size)
                other = self.tables.get(register, jets[-1])
                self._emit(Step(Op.CONTRACT, ZEROS, self.cotangents[register], jets[0], other))
            self._backward(register, instruction)

    def _full_cotangent(self, register: int) -> Block:
        cotangent, size = self.cotangents[register], self.sizes[register]
        if cotangent.size == size:
            return cotangent
        return self._emit(Step(Op.ADD, Block(Arena.COTANGENTS, size), cotangent, scalars=(1.0,)))

    def _backward(self, register: int, instruction: Instruction) -> None:
        op, size, sources, tensors, scalars, index = instruction
        cotangent = self.cotangents[register]
        if max(self.degrees[source] for source in sources) < self.lowest:
            return
        match op:
            case "linear":
                step = Step(Op.TRANSPOSE, a=self._full_cotangent(register), integers=tensors)
                self._send(sources[0], step)
            case "affine" | "batch_norm":
                step = Step(Op.SCALE, a=cotangent, integers=(self.recipes[register],))
                self._send(sources[0], step)
            case "add":
                for source, factor in zip(sources, (1.0, *scalars), strict=True):
                    self._send_scaled(source, cotangent, factor, size)
            case "sum":
                self._send_scaled(sources[0], cotangent, scalars[0], self.sizes[sources[0]])
            case "mul":
                for source, other in (sources, sources[::-1]):
                    step = Step(
                        Op.WEIGH, Block(Arena.COTANGENTS, size), cotangent, self.jets[other]
                    )
                    if self.sizes[source] == size:
                        self._send(source, step)
                    elif self.degrees[source] >= self.lowest:
                        self._send_scaled(source, self._emit(step), 1.0, size)
            case "gather":
                routes = self._routes(range(size), index)
                self._send(sources[0], Step(Op.ROUTE, a=cotangent, integers=routes))
            case "concat":
                for source, span in self._spans(sources):
                    routes = self._routes(span, range(len(span)))
                    self._send(source, Step(Op.ROUTE, a=cotangent, integers=routes))
            case _:
                self._send(sources[0], Step(Op.WEIGH, a=cotangent, b=self.tables[register]))

    def _send(self, register: int, step: Step, size: int | None = None) -> None:
        """Add the step's result to the register's cotangent, if that is needed."""
        if self.degrees[register] >= self.lowest:
            step.addend = self.cotangents.get(register, ZEROS)
            step.out = Block(Arena.COTANGENTS, max(size or self.sizes[register], step.addend.size))
            self.cotangents[register] = self._emit(step)

    def _send_scaled(self, register: int, cotangent: Block, factor: float, size: int) -> None:
        """The same for ``factor * cotangent``, of ``size`` features; undoes a broadcast."""
        if self.sizes[register] != size:
            repeats = size // cotangent.size
            self._send(register, Step(Op.SUM, a=cotangent, scalars=(factor * repeats,)))
        elif factor == 1 and register not in self.cotangents:
            if self.degrees[register] >= self.lowest:
                self.cotangents[register] = cotangent
        else:
            self._send(register, Step(Op.ADD, a=cotangent, scalars=(factor,)), cotangent.size)
