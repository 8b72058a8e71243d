"""What ``explain`` returns."""

from dataclasses import dataclass

from ..kernels import choose_backend
from ._options import Options
from .errors import describe_bytes
from .graph.program import Program
from .run.autodiff import Survey
from .run.planner import Job, Plan, candidates

_FORMS = {"fused": ", fused", "units": ", in unit space", "packed": ""}


@dataclass(frozen=True)
class Explanation:
    """How ``curvature`` would run. Print it.

    Attributes:
        work: Estimated multiply-adds per sample.
        memory: Estimated bytes held at once, beside the model, its inputs and the results.
        reasons: Why, one sentence each.
    """

    strategy: str
    backend: str
    in_features: int
    out_features: int
    work: float
    memory: float
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            (
                f"strategy  {self.strategy}",
                f"backend   {self.backend}",
                f"size      m = {self.in_features}, n = {self.out_features}",
                f"work      {self.work:.2g} multiply-adds per sample",
                f"memory    {describe_bytes(self.memory)}",
                *(f"- {reason}" for reason in self.reasons),
            )
        )


def explain_plan(
    program: Program, plan: Plan, options: Options, job: Job, cached: bool
) -> Explanation:
    def name(one: Plan) -> str:
        narrowed = "" if one.section is program.section else " from the first layer's span"
        return one.strategy + _FORMS[one.form] + narrowed

    fitting = [
        one for one in candidates(program, options, job) if one.bytes <= options.memory_limit
    ]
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
    if not cached:
        reasons.append(
            "The model reads state or values that cannot be watched, so each call records it anew."
        )
    op = "jet_activation" if plan.strategy in ("jets", "sketch") else "contraction"
    backend, why = choose_backend(op, options.backend, job.device, program.dtype)
    if job.graph:
        backend, why = "torch", "autograd must record the work"
    reasons.append(f"Backend: {why}.")
    sizes = program.point.size, program.output.size
    return Explanation(plan.strategy, backend, *sizes, plan.work, plan.bytes, tuple(reasons))


def explain_autodiff(survey: Survey, obstacle: str | None) -> Explanation:
    why = f"The fast strategies are out because {obstacle}." if obstacle else "It was requested."
    reasons = why, f"{survey.rows} samples and {survey.lanes} Hessian rows are taken at a time."
    sizes = survey.inputs, survey.mean.shape[1]
    return Explanation("autodiff", "torch", *sizes, survey.work, survey.bytes, reasons)
