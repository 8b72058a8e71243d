"""The ``spatialvar`` command.

Each subcommand is a module with ``add_arguments(parser)`` and ``run(args) -> int``. Only the
chosen one is imported, so that ``doctor`` works without the extras.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .common.errors import ExperimentError

# words on the command line: (module, summary)
_COMMANDS = {
    ("demo",): (".demo", "fit a small example and draw its covariances"),
    ("doctor",): ("..doctor", "say what was built and which backends work"),
    ("pose",): (".pose.predict", "a person's joints and their covariance, from a trained model"),
    ("reproduce", "univariate"): (".paper.univariate", "three noisy sinusoids (Figures 1 and 3)"),
    ("reproduce", "multivariate"): (".paper.multivariate", "4 to 20 correlated targets (Figure 4)"),
    ("reproduce", "uci"): (".paper.uci", "twelve UCI regression sets (Table 2)"),
    ("reproduce", "pose"): (".pose.command", "human pose with a stacked hourglass (Table 3)"),
    ("reproduce", "heldout"): (".heldout.command", "the estimator against a constant and NGBoost"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser(words).parse_args(words)
        return int(vars(args).pop("run")(args))
    except ExperimentError as error:
        print(f"spatialvar: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        package = (error.name or "spatialvar_cuda").partition(".")[0]
        if package == "spatialvar_cuda":
            raise
        print(
            f"spatialvar: this command needs {package}, which is part of an extra. "
            "Run: pip install 'spatialvar_cuda[experiments]'",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("spatialvar: interrupted.", file=sys.stderr)
        return 130


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spatialvar", description="Full per-sample covariances for regression models."
    )
    top = parser.add_subparsers(required=True, title="commands")
    reproduce = top.add_parser("reproduce", help="run one of the paper's experiments")
    experiments = reproduce.add_subparsers(required=True, title="commands")
    for path, (module_name, summary) in _COMMANDS.items():
        parent = experiments if len(path) > 1 else top
        command = parent.add_parser(path[-1], help=summary, description=summary)
        if tuple(words[: len(path)]) == path:
            module = importlib.import_module(module_name, __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


if __name__ == "__main__":
    sys.exit(main())
