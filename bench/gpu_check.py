"""Builds, tests, sanitizes and benchmarks the package on a GPU, offline and within 10 minutes.

    python bench/gpu_check.py [--out FOLDER] [--minutes 9.5] [--only STEP ...] [--rehearse]

It builds in place and installs nothing. FOLDER gets summary.json (the machine and each step's
outcome), log.txt (all output) and one JSON report per benchmark step. They are written as the
steps end, so a run that is cut short keeps what it had. The status is 0 if every step passed.

--rehearse runs the same steps with no GPU: the tests emulate the compiled kernels, the benchmarks
take small cases on the CPU, and compute-sanitizer, which needs a GPU, is left out.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
DOCTOR = (sys.executable, "-m", "spatialvar_cuda.experiments.cli", "doctor", "--verbose")
KERNELS = "team_kernel|gram_kernel|gram_backward_kernel|contraction_kernel|jet_kernel"
GRACE_SECONDS = 15  # for an interrupted pytest to write its report
INTERRUPTED = threading.Event()
PROBE = """
import json, torch
from spatialvar_cuda.doctor import describe_build
found = dict(describe_build())
if torch.cuda.is_available():
    found["GPU"] = torch.cuda.get_device_name()
    found["arch"] = "%d%d" % torch.cuda.get_device_capability()
print(json.dumps(found))
"""


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = {}
    proof: str = ""  # a pattern that the output must hold, where a status of 0 proves too little


class Stage(NamedTuple):
    """Steps that run side by side. They end when ``until`` of the whole time has passed."""

    until: float
    steps: Sequence[Step]


def plan(out: Path, arch: str, rehearse: bool) -> Iterator[Stage]:
    """What matters most comes first. Time that a stage leaves over goes to the next."""
    cuda = {"SPATIALVAR_CUDA": "1", "SPATIALVAR_CUDA_ARCHS": arch}
    build = sys.executable, "setup.py", "-q", "build_ext", "--inplace"
    yield Stage(0.2, [Step("build", build, cuda)])

    # The doctor runs every kernel and every tile, so it is also what the sanitizers watch. There
    # is no initcheck: the tests fill fresh buffers with NaN, which finds the same faults.
    where = "cpu" if rehearse else r"cuda:0 \([^:\n]*\)"
    ran = rf"(?s)native kernels on {where}\n.*triton kernels on {where}\n.*checks passed"
    checks = [Step("doctor", DOCTOR, proof=ran)]
    for tool in () if rehearse else ("memcheck", "racecheck", "synccheck"):
        options = [f"--tool={tool}", "--error-exitcode=1", f"--kernel-name=regex={KERNELS}"]
        exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun stays inside torch's pool
        checks.append(Step(tool, ["compute-sanitizer", *options, *DOCTOR], exact, ran))
    marked = "gpu or emulated" if rehearse else "gpu"
    tests = [*PYTEST, "tests", "-m", marked, "--numprocesses=auto", "--maxprocesses=12"]
    checks.append(Step("tests", tests, proof=r"\d+ passed"))
    alone = {"OMP_NUM_THREADS": "1"}
    yield Stage(0.45, [step._replace(variables={**alone, **step.variables}) for step in checks])

    def bench(name: str, *arguments: str) -> list[Step]:
        mode = ["--device=cpu", "--quick"] if rehearse else ["--device=cuda", "--budget=0.1"]
        wanted = [word for word in arguments if not (rehearse and word == "--cuda-graphs")]
        return [Step(name, [*PYTEST, *wanted, *mode, f"--report={out / name}.json"])]

    paper = "bench/test_curvature.py::test_paper_network"
    yield Stage(0.62, bench("bench_curvature", paper, "bench/test_launches.py"))
    yield Stage(0.76, bench("bench_steps", "bench/test_layer.py", "bench/test_pose.py"))
    yield Stage(0.86, bench("bench_kernels", "bench/test_gram.py", "bench/test_gaussian.py"))
    yield Stage(1.0, bench("bench_cuda_graphs", paper, "--cuda-graphs"))


def run_step(step: Step, deadline: float, variables: Mapping[str, str]) -> tuple[dict, str]:
    """The step's outcome and its output. At the deadline it is interrupted, and later killed."""
    start = time.monotonic()
    output = ""
    if shutil.which(step.command[0]) is None:
        outcome = f"not run: {step.command[0]} was not found"
    elif start >= deadline or INTERRUPTED.is_set():
        outcome = "not run: out of time"
    else:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env={**os.environ, **variables, **step.variables},
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            outcome = _wait(process, deadline)
            log.seek(0)
            output = log.read()
    if outcome == "passed" and not re.search(step.proof, output):
        outcome = "failed: not every kernel ran"
    seconds = round(time.monotonic() - start, 1)
    return {"outcome": outcome, "seconds": seconds, "command": list(step.command)}, output


def _wait(process: subprocess.Popen, deadline: float) -> str:
    while process.poll() is None and time.monotonic() < deadline and not INTERRUPTED.wait(0.05):
        pass
    if process.returncode is not None:
        return f"failed with status {process.returncode}" if process.returncode else "passed"
    for stop in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, stop)
            process.wait(GRACE_SECONDS)
    return "cut short"


def run_stages(
    stages: Sequence[Stage], seconds: float, out: Path, variables: Mapping[str, str], summary: dict
) -> bool:
    """Run the stages in order, recording into ``out``. Only a failed build stops them."""
    start = time.monotonic()
    results = summary["steps"] = {}
    with (out / "log.txt").open("w", encoding="utf-8") as log:
        for until, steps in stages:
            deadline = start + until * seconds
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                running = [pool.submit(run_step, step, deadline, variables) for step in steps]
                for step, future in zip(steps, running, strict=True):
                    result, output = future.result()
                    results[step.name] = result
                    line = f"{step.name}: {result['outcome']} ({result['seconds']} s)"
                    print(f"===== {line}\n{output}", file=log, flush=True)
                    print(line, flush=True)
                    if result["outcome"] != "passed":
                        print(output[-1000:], flush=True)
                    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
            if "build" in results and results["build"]["outcome"] != "passed":
                break
    return all(result["outcome"] == "passed" for result in results.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results/gpu_check"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all steps")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run these steps alone")
    parser.add_argument("--rehearse", action="store_true", help="run what can run with no GPU")
    args = parser.parse_args(argv)
    start, out = time.monotonic(), args.out.resolve()
    names = [step.name for stage in plan(out, "", False) for step in stage.steps]
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"no step is called {min(unknown)}. The steps: {', '.join(names)}")

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    variables["TRITON_INTERPRET"] = "1" if args.rehearse else "0"
    if args.rehearse:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    probe = subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | variables)
    found = json.loads(probe)
    if "GPU" not in found and not args.rehearse:
        parser.error("torch finds no GPU. Pass --rehearse to run what can run without one")
    machine = {key: found.get(key) for key in ("GPU", "arch", "Python", "torch", "Triton")}

    stages = [
        Stage(until, chosen)
        for until, steps in plan(out, found.get("arch", "90"), args.rehearse)
        if (chosen := [step for step in steps if step.name in (args.only or names)])
    ]
    stages = [Stage(until / stages[-1].until, steps) for until, steps in stages]
    out.mkdir(parents=True, exist_ok=True)
    seconds = 60 * args.minutes - (time.monotonic() - start)
    summary = {"rehearsal": args.rehearse, "machine": machine}
    passed = run_stages(stages, seconds, out, variables, summary)
    print(f"{'All steps passed' if passed else 'NOT ALL STEPS PASSED'}. See {out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: INTERRUPTED.set())
    sys.exit(main())
