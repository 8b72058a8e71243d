"""What ``explain`` returns."""

from dataclasses import dataclass

import torch

from ..kernels import _card, choose_backend
from ._options import Options
from .capture.cache import Recording
from .errors import describe_bytes
from .run.autodiff import Survey
from .run.launches import count_launches
from .run.planner import Job, Plan, candidates
from .run.seed import Seed

_FORMS = {"fused": ", fused", "units": ", in unit space", "packed": ""}


@dataclass(frozen=True)
class Explanation:
    """How ``curvature`` would run. Print it.

    Attributes:
        work: Estimated multiply-adds per sample.
        memory: Estimated bytes held at once, beside the model, its inputs and the results.
        reasons: Why, one sentence each.
        launches: The kernels that a warm call starts on a GPU. Outside the fused executor, each
            torch op counts as one. None for the CPU and for the slow path.
    """

    strategy: str
    backend: str
    in_features: int
    out_features: int
    work: float
    memory: float
    reasons: tuple[str, ...]
    launches: int | None = None

    def __str__(self) -> str:
        return "\n".join(
            (
                f"strategy  {self.strategy}",
                f"backend   {self.backend}",
                f"size      m = {self.in_features}, n = {self.out_features}",
                f"work      {self.work:.2g} multiply-adds per sample",
                f"memory    {describe_bytes(self.memory)}",
                *([] if self.launches is None else [f"launches  {self.launches:,}"]),
                *(f"- {reason}" for reason in self.reasons),
            )
        )


def explain_plan(
    recording: Recording, plan: Plan, seed: Seed, options: Options, job: Job
) -> Explanation:
    program, card = recording.program, _card.card_of(job.device)

    def name(one: Plan) -> str:
        narrowed = "" if one.section is program.section else " from the first layer's span"
        return one.strategy + _FORMS[one.form] + narrowed

    limit = options.limit_on(job.device)
    fitting = [one for one in candidates(program, options, job) if one.bytes <= limit]
    ranked = sorted(fitting, key=lambda one: one.seconds)
    costs = "; ".join(f"{name(one)} {one.seconds / plan.seconds:.1f}" for one in ranked[:4])
    reasons = [f"Estimated time, relative to the best: {costs}."]
    if not program.section.curved:
        reasons.append(
            "The model is piecewise linear, so the Hessian term is exactly 0, at no cost."
        )
    elif options.order == 1:
        reasons.append("With order=1 the Hessian term is left at 0.")
    if plan.rows < job.batch:
        reasons.append(f"The samples are taken {plan.rows} at a time.")
    if plan.groups > 1:
        reasons.append(f"The lanes are cut into {plan.groups} groups to fit memory_limit.")
    if recording.guard is None:
        reasons.append(
            "The model reads state or values that cannot be watched, so each call records it anew."
        )
    backend, why = _backend(plan, options, job, program.dtype)
    reasons.append(f"Backend: {why}.")
    arguments = recording.problem.arguments
    launches = card and count_launches(program, plan, arguments, seed, options)
    sizes = program.point.size, program.output.size
    return Explanation(
        plan.strategy, backend, *sizes, plan.work, plan.bytes, tuple(reasons), launches
    )


def _backend(plan: Plan, options: Options, job: Job, dtype: torch.dtype) -> tuple[str, str]:
    op = "jet_activation" if plan.strategy in ("jets", "sketch") else "contraction"
    if job.graph:
        return "torch", "autograd must record the work"
    if _card.card_of(job.device) is _card.H100:
        first = "triton" if op == "contraction" and not plan.fused else "native"
        backend = first if options.backend == "auto" else options.backend
        return backend, f"there is no GPU, so this is the choice on an {_card.H100.name}"
    return choose_backend("fused" if plan.fused else op, options.backend, job.device, dtype)


def explain_autodiff(survey: Survey, obstacle: str | None) -> Explanation:
    why = f"The fast strategies are out because {obstacle}." if obstacle else "It was requested."
    reasons = why, f"{survey.rows} samples and {survey.lanes} Hessian rows are taken at a time."
    sizes = survey.inputs, survey.mean.shape[1]
    return Explanation("autodiff", "torch", *sizes, survey.work, survey.bytes, reasons)
