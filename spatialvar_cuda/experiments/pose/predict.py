"""``spatialvar pose``: one person's joints and their covariance, from a trained model."""

import argparse
import json
from pathlib import Path

from ...pose import PoseModel, draw_pose
from ..common.errors import ExperimentError
from ..common.options import choose_device

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a file in the models/ folder of `spatialvar reproduce pose`")
    add("image", type=Path)
    add(
        "--box",
        nargs=4,
        type=float,
        required=True,
        metavar=("X", "Y", "WIDTH", "HEIGHT"),
        help="a tight box around the person's joints, in pixels",
    )
    add(
        "--fix",
        nargs=3,
        action="append",
        default=[],
        metavar=("JOINT", "X", "Y"),
        help="a known joint, on which the others are conditioned; may be repeated",
    )
    add("--picture", type=Path, help="draw the skeleton and the 50%% ellipses into this file")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    """Print the joints and the covariance as JSON."""
    if args.picture and args.picture.resolve() == args.image.resolve():
        raise ExperimentError(f"--picture would overwrite the image {args.image}. Choose another.")
    try:
        model = PoseModel.load(args.model).to(choose_device(args.device))
        known = {name: (float(x), float(y)) for name, x, y in args.fix}
        dist = model.predict(args.image, args.box, known)
        if args.picture:
            picture = draw_pose(args.image, model.skeleton, dist.mean, dist.covariance_float64)
            picture.save(args.picture)
    except (ValueError, OSError) as error:
        raise ExperimentError(str(error)) from error
    joints = dict(zip(model.skeleton.names, dist.mean.view(-1, 2).tolist(), strict=True))
    covariance = dist.covariance_float64.tolist()
    print(
        json.dumps({"format_version": _FORMAT_VERSION, "joints": joints, "covariance": covariance})
    )
    return 0
