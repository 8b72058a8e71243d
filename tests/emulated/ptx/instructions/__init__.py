"""What each instruction does. Importing a module here adds its instructions to the table."""

from . import arithmetic, bits, collectives, matrix, transfers  # noqa: F401
from .control import decoded
from .transfers import AsyncCopies

__all__ = ["AsyncCopies", "decoded"]
