"""``spatialvar reproduce pose``: the paper's Table 3."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from ...pose import Crops, PoseDataError
from ..common.errors import ExperimentError
from ..common.methods import METHODS
from ..common.options import add_common_arguments, at_least, choose_device, override
from ..common.ranks import Ranks
from ..common.reports import Results
from ..common.results import Key, Run, TrialRecord, new_record, write_with
from . import data, report, scores
from .settings import PAPER, PRESETS, QUICK, PoseSettings
from .training import Trial

_CASE = "pose"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, list(METHODS), PAPER)
    add = parser.add_argument
    add("--preset", choices=PRESETS, help="sets the defaults (default: paper on a GPU, else cpu)")
    add("--sets", nargs="+", choices=data.SETS, help="coco has other joints, and goes alone")
    add("--data", type=Path, help="holds pose/<set>/ (default: $SPATIALVAR_DATA)")
    add("--skip-missing", action="store_true", help="leave out people whose image is absent")
    add("--warmup-epochs", type=at_least(0), help="on heatmaps alone, shared by all methods")
    add("--channels", type=at_least(2), help="of the hourglass")
    add("--stacks", type=at_least(1), help="hourglasses in a row")
    add("--heatmap-size", type=at_least(2), help="a power of two, and a quarter of the crop")
    add("--mixed-precision", action="store_true", help="train the hourglass in bfloat16")
    add("--workers", type=at_least(0), help="that cut crops (default: 4 a GPU, 0 on a CPU)")


def run(args: argparse.Namespace) -> int:
    try:
        with Ranks.joined(choose_device(args.device), args.threads, in_step=True) as ranks:
            _reproduce(args, settings_from(args, ranks), ranks)
    except PoseDataError as error:
        raise ExperimentError(str(error)) from error
    return 0


def settings_from(args: argparse.Namespace, ranks: Ranks) -> PoseSettings:
    """The preset, overridden by whatever the user gave."""
    on_gpu = ranks.device.type == "cuda"
    if args.quick and args.preset:
        raise ExperimentError("--quick is a preset of its own. Leave out --quick or --preset.")
    preset = QUICK if args.quick else PRESETS[args.preset or ("paper" if on_gpu else "cpu")]
    if args.batch_size % ranks.count or args.batch_size < 2 * ranks.count:
        raise ExperimentError(
            f"--batch-size must give each of {ranks.count} ranks the same number of people, and "
            f"at least 2, got {args.batch_size}."
        )
    try:
        hourglass = override(preset.hourglass, args)
    except ValueError as error:
        raise ExperimentError(str(error)) from error
    return override(
        preset,
        args,
        sets=[name for name in data.SETS if name in (args.sets or preset.sets)],
        held_out=args.held_out or preset.held_out,
        hourglass=hourglass,
        device=ranks.device.type,
        ranks=ranks.count,
    )


def _reproduce(args: argparse.Namespace, settings: PoseSettings, ranks: Ranks) -> None:
    people = data.load(settings.sets, args.data, args.skip_missing)
    hourglass = replace(settings.hourglass, joints=len(people.skeleton.names))
    settings = replace(settings, hourglass=hourglass)
    header = asdict(settings) | {"people": len(people), "data": data.fingerprint(people)}
    folder = ranks.from_leader(lambda: Run(args.out, "pose", header))
    done = ranks.from_leader(lambda: set(folder.records()))
    methods = [name for name in METHODS if name in (args.methods or METHODS)]
    for number in range(settings.trials):
        pending = [name for name in methods if Key(_CASE, name, number) not in done]
        if pending:
            parts = data.split(people, settings, settings.seed + number)
            trial = Trial(number, parts["train"], settings, folder.folder, ranks, args.workers)
            _run_trial(trial, pending, parts, folder)
    if ranks.leads:
        report.publish(Results(folder, folder.records()), people.skeleton)


def _run_trial(trial: Trial, methods: list[str], parts: dict[str, Crops], run: Run) -> None:
    ranks, skeleton = trial.ranks, parts["train"].people.skeleton

    def save(method: str, record: TrialRecord) -> None:
        key = Key(_CASE, method, trial.number)
        run.save(new_record(key, {"seed": trial.seed, **record}, ranks.device))

    for crops in parts.values():  # A broken image should stop the run now, not hours into it.
        crops.read_images(ranks.share(range(len(crops))))
    if ranks.leads:
        save("average_pose", scores.evaluate(scores.average_pose(parts), skeleton))
        report.draw_batch(next(iter(trial.batches)), skeleton, run.folder / "batch.png")
    for method in methods:
        model, record = trial.fit(method)
        predictions = {
            name: scores.predict(model, crops, trial.settings.batch_size, ranks)
            for name, crops in parts.items()
            if not record["diverged"]
        }
        if not ranks.leads:
            continue
        if predictions:
            record |= scores.evaluate(predictions, skeleton)
        if not record["diverged"]:
            stem = f"{method}-{trial.number}"
            write_with(model.save, run.folder / "models" / f"{stem}.pt")
            shown = parts.get("held_out", parts["train"])
            report.draw_predictions(model, shown, run.folder / "pictures" / f"{stem}.png")
            if method == "mse":
                constant = scores.with_constant_covariance(predictions)
                save("constant", scores.evaluate(constant, skeleton))
        save(method, record)  # Last, since it marks the method as done.
