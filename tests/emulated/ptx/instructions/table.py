"""The table of instructions.

A decoder takes an ``Instruction`` and returns its *step*: a function that executes it for the
running threads. What the table does not list is refused, so nothing is silently misread.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

_DECODERS = {}


class Collective(NamedTuple):
    """A step that groups take together. ``whole_groups`` marks the threads whose group is here."""

    step: Callable
    whole_groups: Callable


def decodes(names, modifiers=""):
    """Registers a decoder of these instructions. Each of ``modifiers`` is a pattern."""

    def register(decoder):
        for name in names.split():
            _DECODERS[name] = decoder, re.compile("|".join(modifiers.split()))
        return decoder

    return register


def decode(instruction):
    if instruction.name not in _DECODERS:
        raise NotImplementedError(f"the interpreter has no instruction {instruction.name}")
    decoder, known = _DECODERS[instruction.name]
    for modifier in instruction.modifiers:
        if not known.fullmatch(modifier):
            raise NotImplementedError(f"the interpreter has no {instruction.name}.{modifier}")
    return decoder(instruction)


def do_nothing(threads):
    pass
