"""Run under ``torchrun`` by the runner's tests: one step's gradients, then a whole run.

Its first argument is a file for the gradients. The rest are options of ``reproduce pose``.
"""

import argparse
import sys
from unittest import mock

import torch

from spatialvar_cuda.experiments.common.ranks import Ranks
from spatialvar_cuda.experiments.pose import command, data
from spatialvar_cuda.experiments.pose.training import Trial, method_loss


def first_step(words, ranks):
    """The options, this rank's first batch, and Spatial Variance's gradients on it."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    args = parser.parse_args(words)
    settings = command.settings_from(args, ranks)
    crops = data.split(data.load(["lsp"], args.data), settings, 0)["train"]
    trial = Trial(0, crops, settings, args.out, ranks)
    model, batch = trial.build("spatial"), next(iter(trial.batches))
    model.layer.head.start_at_identity()
    replica = ranks.replicate(model)
    method_loss("spatial", replica, settings, *batch).backward()
    return args, batch, [parameter.grad for parameter in model.parameters()]


if __name__ == "__main__":
    with Ranks.joined(torch.device("cpu")) as ranks:
        args, _, gradients = first_step(sys.argv[2:], ranks)
        everyones = ranks.gather(gradients)
        if ranks.leads:
            torch.save(everyones, sys.argv[1])
        # A process can join its group only once.
        with mock.patch.object(Ranks, "joined") as joined:
            joined.return_value.__enter__.return_value = ranks
            joined.return_value.__exit__.return_value = False
            command.run(args)
