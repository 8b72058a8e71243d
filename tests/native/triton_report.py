"""Compiles every Triton tile configuration with no GPU, and prints what the compiler made of it.

    python tests/native/triton_report.py [--odd] [--json] [--archs 80 90] [--only NAME]

The kernels go through their real launchers and Triton's real specialisation. Only the driver is
a stand-in, which names the target. TRITON_INTERPRET must not be set.
"""

import argparse
import re
import tempfile
from functools import partial

import torch
import triton
from compiler_report import cuobjdump, load_widths, show
from triton.backends.compiler import GPUTarget

from spatialvar_cuda.kernels import _tiles, _triton_launch
from spatialvar_cuda.kernels._contraction.triton_kernels import launch_contraction
from spatialvar_cuda.kernels._gram.triton_kernels import launch_gram, launch_gram_backward
from spatialvar_cuda.kernels._jet.triton_kernels import launch_jet


class NamingDriver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def launches(dtype, length):
    """``(name, launch)`` for each tile of each kernel, on rows of this length."""
    new = partial(torch.empty, dtype=dtype)
    sizes = [tile.rows for tile in _tiles.GRAM]
    for n in [*sizes, 2 * sizes[-1]]:
        out, rest = new(2, n, n), (new(2, n, length), new(2), new(2), new(2, n, n))
        yield f"assembly n={n}", partial(launch_gram, out, rest[0], rest)
    yield "gram n=32", partial(launch_gram, new(2, 32, 32).double(), new(2, 32, length))
    for n in (tile.rows for tile in _tiles.GRAM_BACKWARD):
        tensors = new(2, n, n), new(2, n, length), new(2), new(2, n, length), new(2)
        yield f"gram_backward n={n}", partial(launch_gram_backward, *tensors)
    for n in (tile.rows for tile in _tiles.CONTRACTION):
        left = new(16, 2, length)
        for sides, right in [(1, None), (2, left)]:
            tensors = new(n, 2, length), new(2, length), left, right, new(2, n, 136)
            yield f"contraction n={n} sides={sides}", partial(launch_contraction, *tensors, 1)
    first, second, pairs = new(2, length), new(3, length), torch.triu_indices(2, 2)
    tensors = new(length), new(length), first, second, pairs, first, second
    yield "jet_activation", partial(launch_jet, *tensors)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = cuobjdump("--dump-resource-usage", cubin.name)
        code = cuobjdump("--dump-sass", cubin.name)
    ptx = kernel.asm["ptx"]
    matrix = re.search(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.(\w+)\S*\.(tf32|f64)", ptx)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "global_loads": load_widths(code, "LDG(?:STS)?"),
        "matrix": ".".join(matrix.groups()) if matrix else "",
    }


def compile_all(archs, length, only):
    compiled = []

    def compile_only(kernel, grid, device, args, options):
        tile = [options[key] for key in ("ROWS", "STEP", "num_warps", "num_stages", "maxnreg")]
        compiled.append(resources(kernel.warmup(*args, grid=grid, **options)) | {"tile": tile})

    _triton_launch._start = compile_only
    for arch in archs:
        triton.runtime.driver.set_active(NamingDriver(arch))
        for dtype in (torch.float32, torch.float64):
            for name, launch in launches(dtype, length):
                if only in name:
                    launch()
                    yield {"kernel": name, "arch": arch, "dtype": str(dtype)[6:]} | compiled.pop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--archs", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--odd", action="store_true", help="rows that start at unaligned addresses")
    parser.add_argument("--only", default="", help="kernels whose name holds this")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    args = parser.parse_args()
    show(list(compile_all(args.archs, 255 if args.odd else 256, args.only)), args.json)


if __name__ == "__main__":
    main()
