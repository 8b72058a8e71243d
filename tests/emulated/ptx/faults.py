"""What the interpreter raises."""


class Fault(Exception):
    """The kernel did something that a GPU refuses, or whose result a GPU leaves undefined."""
