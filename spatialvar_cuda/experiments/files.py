"""The runners write their files atomically."""

from .._files import write_atomically

__all__ = ["write_atomically"]
