"""The reverse pass of a network: each step transposed, last to first."""

from .steps import ZEROS, Arena, Block, Degree, Network, Op, Step


def sweep(network: Network, curved: bool) -> list[Step]:
    """The steps that contract the Hessians if ``curved``, and else those that find ``JJᵀ``."""
    reverse = _Reverse(network.output, Degree.CURVED if curved else Degree.FLAT)
    for step in reversed(network.steps):
        if step.out in reverse.cotangents:
            reverse.pull(step)
    if not curved:
        reverse.emit(Step(Op.JACOBIAN, a=reverse.spelled_out(network.input)))
    return reverse.steps


class _Reverse:
    """Pulls cotangents back to every block of degree ``lowest`` or more.

    A cotangent of size 1 stands for the same row in every feature of its block.
    """

    def __init__(self, output: Block, lowest: Degree) -> None:
        self.lowest = lowest
        self.steps: list[Step] = []
        self.cotangents = {output: self.emit(Step(Op.IDENTITY), output.size)}

    def emit(self, step: Step, size: int = 0) -> Block:
        out = Block(Arena.COTANGENTS, size) if size else ZEROS
        self.steps.append(step._replace(out=out))
        return out

    def spelled_out(self, block: Block) -> Block:
        """The block's cotangent, with a row for each feature."""
        cotangent = self.cotangents[block]
        if cotangent.size == block.size:
            return cotangent
        return self.emit(Step(Op.ADD, a=cotangent, scalars=(1.0,)), block.size)

    def pull(self, step: Step) -> None:
        a, b, size, cotangent = step.a, step.b, step.out.size, self.cotangents[step.out]
        self._send_scaled(step.addend, cotangent, 1.0, size)
        if self.lowest is Degree.CURVED and step.curves:
            larger, other = (a, b) if a.size >= b.size else (b, a)
            self.emit(Step(Op.CONTRACT, a=cotangent, b=larger, c=other))
        if max(a.degree, b.degree) < self.lowest:
            return
        match step.op:
            case Op.LINEAR:
                self._send(
                    a, Step(Op.TRANSPOSE, a=self.spelled_out(step.out), tensors=step.tensors)
                )
            case Op.SCALE:
                self._send(a, Step(Op.SCALE, a=cotangent, coefficients=step.coefficients))
            case Op.ACTIVATE:
                self._send(a, Step(Op.WEIGH, a=cotangent, b=b))
            case Op.ROUTE:
                routes = [(target, origin) for origin, target in step.routes]
                self._send(a, Step(Op.ROUTE, a=cotangent, routes=routes))
            case Op.ADD:
                self._send_scaled(a, cotangent, step.scalars[0], size)
            case Op.SUM:
                self._send_scaled(a, cotangent, step.scalars[0], a.size)
            case Op.MULTIPLY:
                for factor, other in ((a, b), (b, a)):
                    weigh = Step(Op.WEIGH, a=cotangent, b=other)
                    if factor.size == size:
                        self._send(factor, weigh)
                    elif factor.degree >= self.lowest:
                        self._send_scaled(factor, self.emit(weigh, size), 1.0, size)

    def _send(self, block: Block, step: Step, size: int = 0) -> None:
        """Add the step's result to the block's cotangent, if that is needed."""
        if block.degree >= self.lowest:
            known = self.cotangents.get(block, ZEROS)
            rows = max(size or block.size, known.size)
            self.cotangents[block] = self.emit(step._replace(addend=known), rows)

    def _send_scaled(self, block: Block, cotangent: Block, factor: float, size: int) -> None:
        """The same for ``factor·cotangent``, of ``size`` features; undoes a broadcast."""
        if block.degree < self.lowest:
            return
        if block.size != size:
            repeats = size // cotangent.size
            self._send(block, Step(Op.SUM, a=cotangent, scalars=(factor * repeats,)))
        elif factor == 1 and block not in self.cotangents:
            self.cotangents[block] = cotangent
        else:
            self._send(block, Step(Op.ADD, a=cotangent, scalars=(factor,)), cotangent.size)
