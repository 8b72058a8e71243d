"""Seeded random models that the fused executor can run."""

import functools
import random

import torch
import torch.nn.functional as F

NEEDS_POSITIVE = ("log", "sqrt", "rsqrt", "reciprocal")
SIZES = (1, 2, 3, 5, 16, 17, 37)
_WITH_SCALARS = {
    "leaky_relu": lambda a: F.leaky_relu(a, 0.2),
    "hardtanh": lambda a: F.hardtanh(a, -0.75, 1.0),
    "elu": lambda a: torch.ops.aten.elu(a, 1.3, 1.1, 0.8),
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "softplus": lambda a: F.softplus(a, 1.7, 3.0),
}
FUNCTIONS = {
    **_WITH_SCALARS,
    **{name: getattr(F, name) for name in ("relu", "silu", "gelu", "mish")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "exp", "sin", "cos", "square")},
    **{name: getattr(torch, name) for name in NEEDS_POSITIVE},
}


class Builder:
    """Value 0 is the input, each ``emit`` makes another, and the last is the output."""

    def __init__(self, in_features, seed=0):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.sizes, self.ops = [in_features], []

    def model(self, dtype=torch.float32):
        ops = [
            (op, sources, [t if t is None else t.to(dtype) for t in tensors])
            for op, sources, tensors in self.ops
        ]

        def forward(x):
            values = [x]
            for op, sources, tensors in ops:
                values.append(op(*(values[source] for source in sources), *tensors))
            return values[-1]

        return forward

    def normal(self, *shape):
        """Exact in float32, so that both dtypes share one reference."""
        return torch.randn(shape, generator=self.generator)

    def emit(self, op, *sources, tensors=()):
        self.ops.append((op, sources, tensors))
        self.sizes.append(op(*(torch.ones(1, self.sizes[s]) for s in sources), *tensors).shape[1])
        return len(self.ops)

    def vector(self, size):
        """Anything that broadcasts to ``size`` features."""
        return self.random.choice([self.normal(), self.normal(size), self.normal(1, size)])

    def optional(self, size):
        return self.random.choice([None, self.normal(size)])

    def linear(self, source, size):
        depth = self.sizes[source]
        weight = self.random.choice([self.normal(size, depth), self.normal(depth, size).T])
        weight = weight / depth**0.5
        forms = [
            (F.linear, self.optional(size)),
            (F.linear, self.vector(size)),
            (lambda a, w, b: F.linear(a, w, b.expand(size)), self.normal(1)),
            (lambda a, w, b: torch.addmm(b[::2], a, w.T), self.normal(2 * size)),
        ]
        op, bias = self.random.choice(forms)
        return self.emit(op, source, tensors=(weight, bias))

    def function(self, source, name):
        if name in NEEDS_POSITIVE:
            source = self.emit(lambda a: a * a + 0.5, source)
        elif name in ("exp", "square"):
            source = self.emit(torch.tanh, source)
        return self.emit(FUNCTIONS[name], source)

    def grow(self):
        pick = self.random.choice
        anywhere = range(len(self.sizes))
        source = anywhere[-1] if self.random.random() < 0.85 else pick(anywhere)
        size = self.sizes[source]
        partner = pick([r for r in anywhere if size == 1 or self.sizes[r] in (1, size)])
        both = pick([(source, partner), (partner, source)])
        kinds = "affine batch_norm add add mul dot sum gather slice concat layer_norm softmax max"
        match pick([*kinds.split(), *["linear", "function"] * 3]):
            case "linear":
                self.linear(source, pick(SIZES))
            case "function":
                self.function(source, pick(sorted(FUNCTIONS)))
            case "affine":
                forms = [
                    lambda a, w, b: a * w + b,
                    lambda a, w, b: torch.sub(b, w * a, alpha=0.8),
                    lambda a, w, b: torch.add(a / (2 + w * w), b, alpha=-0.5),
                    lambda a, w, b: (0.1 - a * 0.8) / 3,
                    lambda a, w, b: -a + 1,
                ]
                self.emit(pick(forms), source, tensors=(self.vector(size), self.vector(size)))
            case "batch_norm":
                moments = self.normal(size), self.normal(size).abs() + 0.5
                tensors = *moments, self.optional(size), self.optional(size)
                self.emit(functools.partial(F.batch_norm, eps=0.01), source, tensors=tensors)
            case "add":
                self.emit(functools.partial(torch.add, alpha=pick([1, 1, -0.6])), *both)
            case "mul":
                self.emit(torch.mul, *both)
            case "dot":
                self.emit(lambda a, b: (a * b).mean(1, True), *both)
            case "sum":
                reduce = pick([torch.sum, torch.mean])
                self.emit(lambda a: reduce(a, 1, True), source)
            case "max":
                join = pick([torch.add, torch.mul])
                self.emit(lambda a: join(a, a.detach().amax(1, True)), source)
            case "gather":
                index = self.random.choices(range(size), k=pick(SIZES))
                self.emit(lambda a: a.gather(1, torch.tensor([index] * len(a))), source)
            case "slice":
                self.emit(lambda a: a[:, size // 3 :: 2], source)
            case "concat":
                self.emit(concatenate, source, pick(anywhere))
            case "layer_norm":
                width = pick(SIZES[2:])
                self.emit(
                    lambda a, w, b: F.layer_norm(a, (width,), w, b, 0.1),
                    self.linear(source, width),
                    tensors=(self.normal(width), self.normal(width)),
                )
            case "softmax":
                self.emit(lambda a: a.softmax(1), source)


def concatenate(*parts):
    return torch.cat(parts, 1)


def random_network(seed):
    """Ends in a smooth layer that also sees the input, so that no term is rounding noise alone."""
    builder = Builder(random.Random(seed).choice([1, 2, 3, 6, 17]), seed)
    for _ in range(builder.random.randint(1, 12)):
        builder.grow()
    joined = builder.emit(concatenate, len(builder.ops), 0)
    hidden = builder.emit(F.silu, builder.linear(joined, 9))
    builder.linear(hidden, builder.random.choice([1, 2, 5, 7, 18]))
    return builder


def mlp(m, widths, function, n):
    builder, value = Builder(m), 0
    for width in widths:
        value = builder.function(builder.linear(value, width), function)
    builder.linear(value, n)
    return builder
