"""Runs the fused executor's PTX on the paper's networks, and prints what it executed.

    python tests/emulated/instruction_report.py [--arch 90] [--float64] [--shapes M,N ...]

Each figure is PTX instructions, counted once for each thread, for each useful multiply-add. Those
are the multiply-adds of the strategy's matrix products and contractions, with no padding. A kernel
of nothing but scalar multiply-adds would score 1. ptxas goes on to merge and drop instructions,
mostly moves and integer arithmetic.
"""

import argparse
import math
from collections import Counter

import torch
from cuda_build import DEFAULT_ARCH
from gpu import SHARED_BYTES, Gpu
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.experiments.paper.networks import ResidualNetwork

KINDS = ("matrix", "float", "integer", "move", "shared", "global", "other memory", "control")
PAPER_SHAPES = ["3,9", "10,10", "4,14", "20,20"]
_CONTROL = {"bra", "brx", "call", "ret", "exit", "bar", "barrier"}
_MOVES = {"mov", "cvt", "cvta", "selp", "shfl"}


def kind_of(opcode):
    name, *suffixes = opcode.split(".")
    if name in ("ld", "st", "cp"):
        return next((space for space in ("shared", "global") if space in suffixes), "other memory")
    if name in _CONTROL:
        return "control"
    if name in _MOVES:
        return "move"
    if name == "mma":
        return "matrix"
    return "float" if suffixes[-1] in ("f32", "f64") else "integer"


def useful_multiply_adds(model, strategy):
    """For one sample of a fully connected network with an activation after each hidden layer."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    weights = sum(layer.weight.numel() for layer in layers)
    later_weights = weights - layers[0].weight.numel()  # the input has no pairs and no cotangents
    m, n = layers[0].in_features, layers[-1].out_features
    pairs, units = math.comb(m + 1, 2), sum(layer.out_features for layer in layers[:-1])
    if strategy == "jets":
        return (1 + m) * weights + pairs * later_weights
    return (1 + m) * weights + n * later_weights + n * pairs * units


def measure(arch, dtype, m, n, batch):
    """The row of the table for the plan that ``curvature`` chooses."""
    torch.manual_seed(0)
    model, x = ResidualNetwork(m, n, n * n + 2).to(dtype), torch.randn(batch, m, dtype=dtype)
    with Gpu(arch).running_cuda() as gpu:
        strategy = sv.explain(model, x).strategy
        sv.curvature(model, x)
    kinds = Counter()
    for launch in gpu.launches:
        for opcode, threads in launch.executed.items():
            kinds[kind_of(opcode)] += threads
    useful = batch * useful_multiply_adds(model, strategy)
    row = {"m": m, "n": n, "width": n * n + 2, "strategy": strategy, "launches": len(gpu.launches)}
    return row | {"all": kinds.total() / useful} | {kind: kinds[kind] / useful for kind in KINDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", type=int, choices=SHARED_BYTES, default=DEFAULT_ARCH)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--shapes", nargs="+", default=PAPER_SHAPES, metavar="M,N")
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    dtype = torch.float64 if args.float64 else torch.float32
    shapes = [map(int, shape.split(",")) for shape in args.shapes]
    rows = [measure(args.arch, dtype, m, n, args.batch) for m, n in shapes]
    table = [list(rows[0])]
    table += [
        [f"{c:.3f}" if isinstance(c, float) else str(c) for c in row.values()] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.rjust, cells, widths)))


if __name__ == "__main__":
    main()
