"""The curvature engine: both terms of any model. docs/architecture.md is the map."""

from ._options import Options
from .api import Curvature, curvature, explain, taylor_terms
from .capture.stand_ins import in_eval_mode
from .capture.tap import tapped
from .capture.user_rules import register_rule
from .explanation import Explanation
from .run.terms import Terms

__all__ = [
    "Curvature",
    "Explanation",
    "Options",
    "Terms",
    "curvature",
    "explain",
    "in_eval_mode",
    "register_rule",
    "tapped",
    "taylor_terms",
]
