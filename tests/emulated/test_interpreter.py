"""The interpreter's own checks. Each kernel is right with one choice and wrong with another."""

import subprocess
from pathlib import Path

import numpy as np
import ptx
import pytest
import torch
from ptx import Configuration, Fault

pytestmark = pytest.mark.emulated

THREADS = 64
IDS = np.arange(THREADS, dtype=np.float32)
# Thread %t has its id as a float in %f0, and its own word of `data` at %own and of `tile` at %slot.
# The kernel ends by storing %f0 to %own.
FRAME = """
.extern .shared .align 16 .b8 tile[];
.visible .entry frame(.param .u64 data) .maxntid 64, 1, 1 {
    .reg .pred %p; .reg .f32 %f<2>; .reg .b32 %t, %slot, %r; .reg .b64 %own, %rd;
    mov.u32 %t, %tid.x;
    cvt.rn.f32.u32 %f0, %t;
    ld.param.u64 %own, [data];
    mad.wide.u32 %own, %t, 4, %own;
    mad.lo.u32 %slot, %t, 4, tile;
    BODY
    st.global.f32 [%own], %f0;
}
"""
ONE_BLOCK = Configuration((1, 1, 1), (THREADS, 1, 1), 4 * THREADS)


def launch(kernel, configuration, *arrays):
    addresses = [array.ctypes.data.to_bytes(8, "little") for array in arrays]
    allocations = [range(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]
    return ptx.run(kernel, configuration, addresses, allocations)


def framed(body):
    return ptx.Module(FRAME.replace("BODY", body)).kernel("frame")


def run(body):
    """What each thread has in %f0 after ``body``. ``data`` starts as 100 plus the thread's id."""
    data = 100 + IDS
    launch(framed(body), ONE_BLOCK, data)
    return data


SWAP_WARPS = "st.shared.f32 [%slot], %f0; {} xor.b32 %r, %slot, 128; ld.shared.f32 %f0, [%r];"
SHUFFLE_EVENS = """
    and.b32 %r, %t, 1; setp.ne.u32 %p, %r, 0; @%p bra done;
    shfl.sync.bfly.b32 %f0, %f0, {};
    done:
"""
SWAPPED = IDS.reshape(2, -1)[::-1].flatten()
EVENS_SHUFFLED = np.where(IDS % 2, IDS, np.arange(THREADS) ^ 2)
CASES = {
    "misaligned global": ("ld.global.f32 %f0, [%own+{}];", 0, 100 + IDS, 2, "misaligned"),
    "misaligned vector": (
        "and.b64 %rd, %own, {}; ld.global.v2.f32 {{%f0, %f1}}, [%rd];",
        *(-8, 100 + IDS // 2 * 2, -4, "misaligned"),
    ),
    "misaligned shared": ("st.shared.f32 [%slot+{}], %f0;", 0, IDS, 1, "misaligned"),
    "past global": ("ld.global.f32 %f1, [%own+{}];", 0, IDS, 4, "global memory out of"),
    "before global": ("ld.global.f32 %f1, [%own+{}];", 0, IDS, -4, "global memory out of"),
    "past shared": ("st.shared.f32 [%slot+{}], %f0;", 0, IDS, 4, "shared memory out of"),
    "before shared": ("st.shared.f32 [%slot+{}], %f0;", 0, IDS, -4, "shared memory out of"),
    "past generic shared": (
        "cvt.u64.u32 %rd, %slot; cvta.shared.u64 %rd, %rd; st.f32 [%rd+{}], %f0;",
        *(0, IDS, 4, "shared memory out of"),
    ),
    "past local": (
        ".local .b8 own[8]; st.local.f32 [own+{}], %f0;",
        *(4, IDS, 8, "local memory out of"),
    ),
    "past parameters": ("ld.param.u32 %r, [data+{}];", 4, IDS, 8, "param memory out of"),
    "lane outside its mask": (
        SHUFFLE_EVENS,
        *("2, 31, 0x55555555", EVENS_SHUFFLED, "2, 31, 0x55555554", "not in its own mask"),
    ),
    "source outside the mask": (
        SHUFFLE_EVENS,
        *("2, 31, 0x55555555", EVENS_SHUFFLED, "1, 31, 0x55555555", "reads a lane"),
    ),
    "absent lane in the mask": (
        SHUFFLE_EVENS,
        *("2, 31, 0x55555555", EVENS_SHUFFLED, "2, 31, 0xffffffff", "divergent"),
    ),
    "skipped barrier": (
        "setp.ge.u32 %p, %t, {}; @%p bra done; bar.sync 0; done:",
        *(64, IDS, 32, "divergent"),
    ),
    "two barriers": (
        "setp.ge.u32 %p, %t, {}; @%p bra other; bar.sync 0; bra done; other: bar.sync 0; done:",
        *(64, IDS, 32, "divergent"),
    ),
    "read after write": (
        SWAP_WARPS,
        "bar.sync 0;",
        SWAPPED,
        "",
        "warps in shared memory: one reads",
    ),
    "write after read": (
        SWAP_WARPS.format("bar.sync 0;") + "{} st.shared.f32 [%slot], %f0;",
        *("bar.sync 0;", SWAPPED, "", "warps in shared memory: one reads"),
    ),
    "two writers": (
        "and.b32 %r, %slot, {}; st.shared.f32 [%r], %f0;",
        *(255, IDS, 127, "warps in shared memory: one writes"),
    ),
    "race in global memory": (
        "mad.lo.s32 %r, %t, -2, 63; mad.wide.s32 %rd, %r, 4, %own; ld.global.f32 %f0, [%rd]; {}",
        *("bar.sync 0;", 100 + IDS[::-1], "", "warps in global memory: one reads"),
    ),
    "indexed branch": (
        """rem.u32 %r, %t, {}; table: .branchtargets done, odd; brx.idx %r, table;
        odd: neg.f32 %f0, %f0; done:""",
        *(2, np.where(IDS % 2, -IDS, IDS), 3, "indexed branch"),
    ),
}


@pytest.mark.parametrize(("body", "right", "want", "wrong", "fault"), CASES.values(), ids=CASES)
def test_each_fault_fires(body, right, want, wrong, fault):
    assert (run(body.format(right)) == want).all()
    with pytest.raises(Fault, match=fault):
        run(body.format(wrong))


def test_blocks_may_share_only_what_none_writes():
    two_blocks, data = ONE_BLOCK._replace(grid=(2, 1, 1)), np.concatenate([IDS, IDS])
    body = "ld.global.f32 %f1, [%own]; mov.u32 %r, %ctaid.x; mad.wide.u32 %own, %r, 256, %own;"
    launch(framed(body + "setp.eq.u32 %p, %r, 0; @%p ret; neg.f32 %f0, %f1;"), two_blocks, data)
    assert (data == np.concatenate([IDS, -IDS])).all()
    with pytest.raises(Fault, match="race between blocks"):
        launch(framed(body + "bar.sync 0;"), two_blocks, data)


def test_what_was_never_written_is_nan():
    written = "setp.lt.u32 %p, %t, 40; @%p st.shared.f32 [%slot], %f0; ld.shared.f32 %f0, [%slot];"
    np.testing.assert_array_equal(run(written), np.where(IDS < 40, IDS, np.nan))
    assert np.isnan(run("add.f32 %f0, %f0, %f1;")).all()


@pytest.mark.parametrize(
    ("wait", "want"),
    [
        ("cp.async.commit_group; cp.async.wait_group 0;", 100 + IDS),
        ("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;", 100 + IDS),
        ("cp.async.wait_all;", 100 + IDS),
        ("cp.async.commit_group; cp.async.wait_group 1;", np.nan),
        ("cp.async.commit_group;", np.nan),
        ("cp.async.wait_group 0;", np.nan),
    ],
)
def test_an_asynchronous_copy_lands_only_when_it_is_waited_for(wait, want):
    copy = "st.shared.f32 [%slot], %f0; cp.async.ca.shared.global [%slot], [%own], 4;"
    np.testing.assert_array_equal(run(f"{copy} {wait} ld.shared.f32 %f0, [%slot];"), want)


def test_a_short_copy_fills_with_zeros_and_reads_no_further():
    body = """
        and.b32 %r, %t, 3; setp.eq.u32 %p, %r, 0;
        sub.u32 %r, 256, %slot; shr.u32 %r, %r, 2; min.u32 %r, %r, 16; and.b32 %r, %r, 28;
        @%p cp.async.cg.shared.global [%slot], [%own], 16, %r;
        cp.async.wait_all; bar.sync 0; ld.shared.f32 %f0, [%slot];
    """
    # The last three quads of threads copy 3, 2 and 1 of their words.
    zeros = np.isin(IDS, [55, 58, 59, 61, 62, 63])
    assert (run(body) == np.where(zeros, 0, 100 + IDS)).all()


def test_a_barrier_reduces_over_its_block():
    body = "setp.lt.u32 %p, %t, 37; bar.red.popc.u32 %r, 0, %p; cvt.rn.f32.u32 %f0, %r;"
    assert (run(body) == 37).all()


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        ({"opted_in": None}, "having opted in to 49152"),
        ({"opted_in": 59999}, "having opted in to 59999"),
        ({"opted_in": 70000}, "on a GPU with 65536"),
        ({"block": (128, 1, 1)}, "blocks of 128 threads"),
        ({"grid": (0, 1, 1)}, "invalid grid"),
        ({"grid": (1, 65536, 1)}, "invalid grid"),
    ],
)
def test_a_launch_is_refused_as_the_runtime_would(wrong, fault):
    right = ONE_BLOCK._replace(shared_bytes=60000, opted_in=60000)
    ptx.check_configuration(framed(""), right, 65536)
    with pytest.raises(Fault, match=fault):
        ptx.check_configuration(framed(""), right._replace(**wrong), 65536)


@pytest.mark.parametrize(
    "body", ["atom.global.add.u32 %r, [%own], 1;", "min.NaN.f32 %f0, %f0, %f0;"]
)
def test_an_unknown_instruction_is_refused(body):
    with pytest.raises(NotImplementedError, match="the interpreter has no"):
        run(body)


def test_instructions_are_counted_for_each_thread_that_runs_them():
    """Thread t goes round t + 1 times."""
    loop = "again: add.f32 %f0, %f0, %f0; sub.s32 %t, %t, 1; setp.ge.s32 %p, %t, 0; @%p bra again;"
    executed = launch(framed(loop), ONE_BLOCK, IDS.copy())
    assert executed["add.f32"] == executed["bra"] == THREADS * (THREADS + 1) // 2
    assert executed["st.global.f32"] == THREADS


@pytest.mark.parametrize(("dtype", "kernel"), [(np.float32, "in_float"), (np.float64, "in_double")])
def test_cudas_own_functions_keep_their_accuracy(dtype, kernel, nvcc):
    """They lean on bit tricks, directed rounding, tables, carries, calls and local memory."""
    source = Path(__file__).with_name("functions.cu")
    command = ["nvcc", "-arch=compute_90", "-ptx", source, "-o", "-"]
    module = ptx.Module(subprocess.check_output(command, text=True))
    # More threads than the interpreter takes at once.
    x = np.concatenate([np.linspace(-9, 9, 8192), np.geomspace(1e-30, 1e30, 128)]).astype(dtype)
    functions = ["sin", "cos", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "rsqrt"]
    got = np.empty((len(x), len(functions)), dtype)
    launch(module.kernel(kernel), Configuration((len(x) // 128, 1, 1), (128, 1, 1)), x, got)
    exact = torch.stack([getattr(torch, name)(torch.tensor(x).double()) for name in functions], 1)
    limits = np.finfo(dtype)
    want = exact.to(torch.from_numpy(got).dtype)
    np.testing.assert_allclose(got, want, rtol=8 * limits.eps, atol=limits.tiny)
