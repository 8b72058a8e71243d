"""An interpreter of PTX in NumPy. It knows nothing of torch or of this project's kernels.

One register is one array, with an element for each thread, so an instruction runs for many blocks
at once. Global memory is this process's own, and a kernel reads and writes it in place.
"""

from .faults import Fault
from .launch import Configuration, check_configuration, run
from .parser import Module

__all__ = ["Configuration", "Fault", "Module", "check_configuration", "run"]
