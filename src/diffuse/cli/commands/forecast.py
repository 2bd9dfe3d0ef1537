"""`diffuse forecast`."""

import argparse
import json
from collections.abc import Iterator

import numpy as np

from diffuse.cli.commands import model_flags
from diffuse.utils import files
from diffuse.utils.progress import Progress, say
from diffuse.utils.trees import Json

_SCORES = ("crps", "rmse", "spread_skill", "persistence_mae")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    add = parser.add_argument
    add("data", metavar="DATA", help="a NetCDF or Zarr file, an array, or anything aux.data takes")
    add("--out", metavar="PATH", help=".nc, .zarr or .npz; without it, only scores are printed")
    add(
        "--starts",
        type=_starts,
        default=[-1],
        metavar="23,47",
        help="positions of the last known frame, or a range such as 23:96:6 (default: the final)",
    )
    add("--leads", type=int, default=10, help="frames to draw from each start (default: 10)")
    add("--members", type=int, default=8, help="forecasts from each start (default: 8)")
    add("--seed", type=int, default=0, help="decides each member's noise, with its index")
    add("--inflation", type=float, help="factor on the noise; 1 is none (default: the model's)")
    add("--variables", default=(), metavar="U,V", help="the data's names for the model's variables")
    add("--split", default="train", help="the part of a data set to read: train, val, test or all")
    add("--batch_size", type=int, help="members at once (default: up to 32 for each device)")
    add("--json", action="store_true", help="print the scores by lead as one JSON object")
    model_flags.add_sampler(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse.cli import forecast_files, overwriting
    from diffuse.errors import UserError
    from diffuse.models import forecasting

    if args.out:
        overwriting.check("--out", args.out, [args.data], models=(args.model, args.guide))
        forecast_files.check_writable(files.absolute(args.out))
    model = model_flags.model(args)
    frames = forecasting.frames_for(
        model.description, args.data, variables=args.variables, split=args.split
    )
    positions = range(len(frames))
    starts = [
        start + len(frames) * (-len(frames) <= start < 0)
        for item in args.starts
        for start in (positions[item] if isinstance(item, slice) else [item])
    ]
    if not starts:
        raise UserError(f"--starts names none of the {len(frames):,} frames of {frames.name}.")
    sampler, guide = model_flags.sampler(args, model), model_flags.guide(args)
    counts = args.leads, args.members, args.seed
    job = forecasting.RollOut(
        model, frames, np.array(starts), *counts, sampler, guide, args.batch_size, args.inflation
    )
    if not args.out and (frames.recording.run_end(job.starts) == job.starts + 1).all():
        raise UserError(
            f"{frames.name} has no frames after the start to score against. Give --out=FILE.nc to "
            "write the forecast, or earlier --starts."
        )
    scores = job.new_scores()

    def counted() -> Iterator[np.ndarray]:
        with Progress("Forecasting", len(starts), unit="starts") as progress:
            for done, forecast in enumerate(job.forecasts(scores), 1):
                progress.update(done)
                yield forecast

    if args.out:
        forecast_files.write(files.absolute(args.out), job, counted())
        say(f"Wrote {args.out}: {len(starts):,} × {args.members:,} members × {args.leads:,} leads.")
    else:
        for _ in counted():
            pass
    record = scores.to_json(frames.names) if scores.has_truth else {}
    if args.json:
        print(json.dumps(record | {"starts": starts, "members": args.members, "leads": args.leads}))
    elif record:
        tables = record.get("variables", {"": record})
        print("\n\n".join(f"{name}\n{_table(each)}".lstrip("\n") for name, each in tables.items()))


def _table(record: Json) -> str:
    rows: list[tuple[str, ...]] = [("lead", *_SCORES)]
    for lead, values in enumerate(zip(*(record[name] for name in _SCORES), strict=True), 1):
        if values[0] is not None:
            rows.append((str(lead), *("-" if x is None else f"{x:.4g}" for x in values)))
    return "\n".join(f"{row[0]:>4}" + "".join(f"{cell:>17}" for cell in row[1:]) for row in rows)


def _starts(text: str) -> list[int | slice]:
    try:
        items = [
            slice(*(int(end) if end.strip() else None for end in item.split(":")))
            if ":" in item
            else int(item)
            for item in text.split(",")
        ]
        if any(item.step == 0 if isinstance(item, slice) else abs(item) >= 2**62 for item in items):
            raise ValueError(text)
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            f"give positions such as 23,47 or a range such as 23:96:6, not {text!r}"
        ) from None
    return items
