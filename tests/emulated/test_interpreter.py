"""The interpreter itself, on small kernels: each of its checks fires, and only when it should."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ptx
import pytest
import torch
from ptx import Configuration, Fault

pytestmark = pytest.mark.emulated

THREADS = 64
RANKS = np.arange(THREADS)
IDS = RANKS.astype(np.float32)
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


class Trial(NamedTuple):
    """With ``right`` in its gap, ``body`` gives ``want``. With ``wrong`` there, it faults."""

    body: str
    right: object
    wrong: object
    fault: str
    want: np.ndarray = IDS


LOAD, STORE = "ld.global.f32 %f1, [%own+{}];", "st.shared.f32 [%slot+{}], %f0;"
LOAD_PAIR = "and.b64 %rd, %own, {}; ld.global.v2.f32 {{%f0, %f1}}, [%rd];"
STORE_GENERIC = "cvt.u64.u32 %rd, %slot; cvta.shared.u64 %rd, %rd; st.f32 [%rd+{}], %f0;"
SHUFFLE_EVENS = """
    and.b32 %r, %t, 1; setp.ne.u32 %p, %r, 0; @%p bra done; shfl.sync.bfly.b32 %f0, %f0, {}; done:
"""
EVENS, EVENS_SHUFFLED = "2, 31, 0x55555555", np.where(RANKS % 2, IDS, RANKS ^ 2)
SKIP_BARRIER = "setp.ge.u32 %p, %t, {}; @%p bra done; bar.sync 0; done:"
TWO_BARRIERS = "setp.ge.u32 %p, %t, {}; @%p bra late; bar.sync 0; bra done; late: bar.sync 0; done:"
SWAP_WARPS = "st.shared.f32 [%slot], %f0; {} xor.b32 %r, %slot, 128; ld.shared.f32 %f0, [%r];"
SWAP_THEN_STORE = SWAP_WARPS.format("bar.sync 0;") + "{} st.shared.f32 [%slot], %f0;"
FOLD_WARPS = "and.b32 %r, %slot, {}; st.shared.f32 [%r], %f0;"
REVERSE = "mad.lo.s32 %r, %t, -2, 63; mad.wide.s32 %rd, %r, 4, %own; ld.global.f32 %f0, [%rd]; {}"
NEGATE_ODDS = """
    rem.u32 %r, %t, {}; table: .branchtargets done, odd; brx.idx %r, table;
    odd: neg.f32 %f0, %f0; done:
"""
TRIALS = {
    "misaligned global": Trial(LOAD, 0, 2, "misaligned"),
    "misaligned vector": Trial(LOAD_PAIR, -8, -4, "misaligned", 100 + IDS // 2 * 2),
    "misaligned shared": Trial(STORE, 0, 1, "misaligned"),
    "past global": Trial(LOAD, 0, 4, "global memory out of bounds"),
    "before global": Trial(LOAD, 0, -4, "global memory out of bounds"),
    "past shared": Trial(STORE, 0, 4, "shared memory out of bounds"),
    "before shared": Trial(STORE, 0, -4, "shared memory out of bounds"),
    "past generic shared": Trial(STORE_GENERIC, 0, 4, "shared memory out of bounds"),
    "past local": Trial(".local .b8 own[8]; st.local.f32 [own+{}], %f0;", 4, 8, "local memory"),
    "past parameters": Trial("ld.param.u32 %r, [data+{}];", 4, 8, "param memory"),
    "lane unmasked": Trial(SHUFFLE_EVENS, EVENS, "2, 31, 0x55555554", "own mask", EVENS_SHUFFLED),
    "source unmasked": Trial(SHUFFLE_EVENS, EVENS, "1, 31, 0x55555555", "reads a", EVENS_SHUFFLED),
    "absent lane masked": Trial(SHUFFLE_EVENS, EVENS, "2, 31, -1", "divergent", EVENS_SHUFFLED),
    "skipped barrier": Trial(SKIP_BARRIER, 64, 32, "divergent"),
    "two barriers": Trial(TWO_BARRIERS, 64, 32, "divergent"),
    "read after write": Trial(SWAP_WARPS, "bar.sync 0;", "", "shared.*one reads", RANKS ^ 32),
    "write after read": Trial(SWAP_THEN_STORE, "bar.sync 0;", "", "shared.*one reads", RANKS ^ 32),
    "two writers": Trial(FOLD_WARPS, 255, 127, "shared memory: one writes"),
    "global race": Trial(REVERSE, "bar.sync 0;", "", "global memory: one reads", 163 - IDS),
    "indexed branch": Trial(NEGATE_ODDS, 2, 3, "indexed branch", np.where(RANKS % 2, -IDS, IDS)),
    "trap": Trial("setp.eq.u32 %p, %t, {}; @%p trap;", 64, 63, "trapped"),
}


@pytest.mark.parametrize("trial", TRIALS.values(), ids=TRIALS)
def test_each_fault_fires(trial):
    assert (run(trial.body.format(trial.right)) == trial.want).all()
    with pytest.raises(Fault, match=trial.fault):
        run(trial.body.format(trial.wrong))


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("sub.s32 %r, %t, 30; div.s32 %r, %r, 7;", np.trunc((RANKS - 30) / 7)),
        ("sub.s32 %r, %t, 30; shr.s32 %r, %r, %t;", (RANKS - 30) >> RANKS),
        ("shl.b32 %r, 1, %t; popc.b32 %r, %r;", RANKS < 32),
        ("bfe.s32 %r, %t, 1, 3;", (RANKS // 2 + 4) % 8 - 4),
        ("shf.l.wrap.b32 %r, 0xc0000000, %t, 34;", 4 * RANKS + 3),
        ("prmt.b32 %r, %t, 0x8000, 0xdd04;", 256 * RANKS - 65536),
        ("shfl.sync.up.b32 %r, %t, 3, 0, -1;", np.where(RANKS % 32 < 3, RANKS, RANKS - 3)),
        ("shfl.sync.down.b32 %r, %t, 3, 31, -1;", np.where(RANKS % 32 > 28, RANKS, RANKS + 3)),
        ("shfl.sync.idx.b32 %r, %t, 2, 0x181f, -1;", RANKS // 8 * 8 + 2),
        ("setp.lt.u32 %p, %t, 5; vote.sync.ballot.b32 %r, %p, -1;", 31 * (RANKS < 32)),
        ("setp.lt.u32 %p, %t, 37; bar.red.popc.u32 %r, 0, %p;", 37),
    ],
)
def test_integer_and_collective_instructions(body, want):
    assert (run(body + "cvt.rn.f32.s32 %f0, %r;") == want).all()


def test_each_thread_may_have_its_generic_address_in_another_space():
    body = """
        st.shared.f32 [%slot], %f0; cvt.u64.u32 %rd, %slot; cvta.shared.u64 %rd, %rd;
        setp.lt.u32 %p, %t, 9; selp.b64 %rd, %rd, %own, %p; ld.f32 %f0, [%rd];
        isspacep.shared %p, %rd; @%p neg.f32 %f0, %f0;
    """
    assert (run(body) == np.where(IDS < 9, -IDS, 100 + IDS)).all()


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
