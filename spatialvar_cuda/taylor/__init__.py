"""The curvature engine: both terms of any model. docs/architecture.md is the map."""

from ._options import Options
from .api import Curvature, curvature, explain, taylor_terms
from .capture.sandbox import capture_point, evaluating
from .capture.user_rules import register_rule
from .explanation import Explanation
from .run.terms import Terms

__all__ = [
    "Curvature",
    "Explanation",
    "Options",
    "Terms",
    "capture_point",
    "curvature",
    "evaluating",
    "explain",
    "register_rule",
    "taylor_terms",
]
