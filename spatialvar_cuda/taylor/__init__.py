"""The curvature engine: both terms of any model. docs/architecture.md is the map."""

from ._api import Curvature, curvature, explain, taylor_terms
from ._explain import Explanation
from ._options import Options
from ._sandbox import capture_point, evaluating
from ._terms import Terms
from ._user_rules import register_rule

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
