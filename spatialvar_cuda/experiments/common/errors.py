"""The error that the command line shows without a traceback."""


class ExperimentError(Exception):
    """A problem with the data, the options or the output folder, which the user can mend."""
