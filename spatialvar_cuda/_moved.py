"""Keeps the module names in users' pickles resolving, after their classes have moved."""

import sys

from ._distributions import gaussian, moments
from ._heads import expansion
from .kernels._gaussian import twin

_MOVED = {
    "_expansion": expansion,
    "_gaussian": gaussian,
    "_moments": moments,
    "kernels._gaussian_twin": twin,
}
sys.modules.update({f"{__package__}.{old}": module for old, module in _MOVED.items()})
