"""Seeded random programs for the dense executor."""

import random

import torch

from spatialvar_cuda.kernels._fused.executor import DENSE_FUNCTIONS, DenseProgram, Instruction

NEEDS_POSITIVE = ("log", "sqrt", "rsqrt", "reciprocal")
SCALARS = {
    "leaky_relu": (0.2,),
    "hardtanh": (-0.7, 0.9),
    "elu": (1.3, 1.1, 0.8),
    "softplus": (1.7, 3.0),
}
SIZES = (1, 2, 3, 5, 16, 17, 37)


class Builder:
    def __init__(self, in_features, seed=0):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.sizes, self.instructions, self.tensors = [in_features], [], []

    def program(self):
        return DenseProgram(self.sizes[0], self.instructions)

    def normal(self, *shape):
        """Exact in float32, so that both dtypes share one reference."""
        return torch.randn(shape, generator=self.generator)

    def emit(self, op, *sources, size=None, tensors=(), scalars=(), index=()):
        size = size or max(self.sizes[source] for source in sources)
        positions = []
        for tensor in tensors:
            positions.append(-1 if tensor is None else len(self.tensors))
            self.tensors += [] if tensor is None else [tensor]
        self.instructions.append(Instruction(op, size, sources, tuple(positions), scalars, index))
        self.sizes.append(size)
        return len(self.instructions)

    def optional(self, size):
        return self.random.choice([None, self.normal(), self.normal(size), self.normal(1, size)])

    def linear(self, source, size):
        depth = self.sizes[source]
        weight = self.random.choice([self.normal(size, depth), self.normal(depth, size).T])
        return self.emit(
            "linear", source, size=size, tensors=(weight / depth**0.5, self.optional(size))
        )

    def function(self, source, name):
        if name in NEEDS_POSITIVE:
            source = self.emit("affine", self.emit("square", source), scalars=(1.0, 1.0, 0.5))
        elif name in ("exp", "square"):
            source = self.emit("tanh", source)
        return self.emit(name, source, scalars=SCALARS.get(name, ()))

    def layer_norm(self, source):
        size = self.sizes[source]
        mean = self.emit("sum", source, size=1, scalars=(1 / size,))
        centred = self.emit("add", source, mean, scalars=(-1.0,))
        variance = self.emit("sum", self.emit("square", centred), size=1, scalars=(1 / size,))
        inverse = self.emit("rsqrt", self.emit("affine", variance, scalars=(1.0, 1.0, 0.1)))
        normed = self.emit("mul", centred, inverse)
        return self.emit("affine", normed, tensors=(self.normal(size), self.normal(size)))

    def softmax(self, source):
        shifted = self.emit("add", source, self.emit("max", source, size=1), scalars=(-1.0,))
        powers = self.emit("exp", shifted)
        return self.emit("mul", self.emit("reciprocal", self.emit("sum", powers, size=1)), powers)

    def grow(self):
        pick = self.random.choice
        anywhere = range(len(self.sizes))
        source = anywhere[-1] if self.random.random() < 0.85 else pick(anywhere)
        size = self.sizes[source]
        partner = pick([r for r in anywhere if size == 1 or self.sizes[r] in (1, size)])
        both = pick([(source, partner), (partner, source)])
        kinds = "affine batch_norm add add mul sum gather concat layer_norm softmax max"
        match pick([*kinds.split(), *["linear", "function"] * 3]):
            case "linear":
                self.linear(source, pick(SIZES))
            case "function":
                self.function(source, pick(DENSE_FUNCTIONS))
            case "affine":
                tensors = self.optional(size), self.optional(size)
                self.emit("affine", source, tensors=tensors, scalars=(0.8, -0.5, 0.1))
            case "batch_norm":
                moments = self.normal(size), self.normal(size).abs() + 0.5
                tensors = *moments, self.optional(size), self.optional(size)
                self.emit("batch_norm", source, tensors=tensors, scalars=(0.01,))
            case "add":
                self.emit("add", *both, scalars=pick([(), (), (-0.6,)]))
            case "mul":
                self.emit("mul", *both)
            case "sum":
                self.emit("sum", source, size=1, scalars=(pick([1.0, 1 / size]),))
            case "max":
                self.emit(pick(["add", "mul"]), source, self.emit("max", source, size=1))
            case "gather":
                index = tuple(self.random.choices(range(size), k=pick(SIZES)))
                self.emit("gather", source, size=len(index), index=index)
            case "concat":
                other = pick(anywhere)
                self.emit("concat", source, other, size=size + self.sizes[other])
            case "layer_norm":
                self.layer_norm(self.linear(source, pick(SIZES[2:])))
            case "softmax":
                self.softmax(source)


def random_program(seed):
    """Ends in a smooth layer that also sees the input, so that no term is rounding noise alone."""
    builder = Builder(random.Random(seed).choice([1, 2, 3, 6, 17]), seed)
    for _ in range(builder.random.randint(1, 12)):
        builder.grow()
    last = len(builder.instructions)
    joined = builder.emit("concat", last, 0, size=builder.sizes[last] + builder.sizes[0])
    hidden = builder.emit("silu", builder.linear(joined, 9))
    builder.linear(hidden, builder.random.choice([1, 2, 5, 7, 18]))
    return builder
