"""Trains `vae` on fields and on volumes, and then a model of those volumes with and without it.

    python -m benchmarks.quality.autoencoders fields --data=era5_uk.nc
    python -m benchmarks.quality.autoencoders volumes --data=hippocampus.zip
    python -m benchmarks.quality.autoencoders latents --data=hippocampus.zip

`latents` uses the autoencoder of `volumes`, and trains it first if need be. A finished run in
--folder is only scored again.
"""

import argparse
import json
import pathlib

from benchmarks.common import commands
from diffuse.runs import metrics

SHOWN = ("psnr", "resized_psnr", "histogram_error", "spectrum_error")


def trained(config: str, run: pathlib.Path, overrides: dict[str, object], *more: str) -> None:
    """Prints its last scores, and the processor minutes of its last start, with any encoding."""
    record = run.with_suffix(".json")
    if not record.exists():
        record.write_text(json.dumps(commands.train(config, run, overrides=overrides)))
    seconds = json.loads(record.read_text())
    if more:
        commands.train(config, run, *more, overrides=overrides)
    row = [row for row in metrics.read(run) if row["collection"] != metrics.TRAIN][-1]
    scores = (f"{name} {value:.4g}" for name, value in row.items() if name.startswith(SHOWN))
    print(f"{run.name}: {seconds / 60:.1f} processor minutes", *scores, sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("part", choices=("fields", "volumes", "latents"))
    add("--data", required=True, help="a NetCDF file for fields, and else a folder or zip of NIfTI")
    add("--folder", type=pathlib.Path, default=pathlib.Path("runs/autoencoders"))
    add("--seed", type=int, default=0)
    add("--latent_channels", type=int, default=4)
    add("--steps", type=int, help="of the autoencoder (default: as it ships)")
    add("--voxel_steps", type=int, default=2000)
    add("--latent_steps", type=int, default=1000)
    add("--samples", type=int, default=64, help="scored against the held-out volumes")
    args = parser.parse_args()

    kind = "fields" if args.part == "fields" else "volumes"
    common: dict[str, object] = {"aux.data": args.data, "seed": args.seed}
    codec = args.folder / f"{kind}_{args.latent_channels}_channels_seed_{args.seed}"
    own = {"aux.latent_channels": args.latent_channels}
    trained(
        f"vae:{kind}", codec, common | own | ({"num_train_steps": args.steps} if args.steps else {})
    )
    if args.part != "latents":
        return
    common |= {"evals.samples.every": None, "evals.fid.held_out": True}
    common |= {"aux.eval_samples": args.samples}
    on_latents = {"train_ds.codec": codec, "train_ds.cache": True}
    for name, steps, overrides in [
        (f"voxels_seed_{args.seed}", args.voxel_steps, common),
        (f"latents_of_{codec.name}", args.latent_steps, common | on_latents),
    ]:
        run = args.folder / f"{name}_{steps}_steps"
        trained("volumes", run, overrides | {"num_train_steps": steps}, "--eval_names=fid")


if __name__ == "__main__":
    main()
