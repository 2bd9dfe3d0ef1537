"""Trains `vae` on pictures, fields and volumes, and a model of those volumes with and without it.

    python -m benchmarks.quality.autoencoders pictures --data=cifar10.zip
    python -m benchmarks.quality.autoencoders fields --data=era5_uk.nc
    python -m benchmarks.quality.autoencoders volumes --data=hippocampus.zip
    python -m benchmarks.quality.autoencoders latents --data=hippocampus.zip

`latents` uses the autoencoder of `volumes`, and trains it first if need be. A finished run in
--folder is only scored again.
"""

import argparse
import json
import pathlib

import numpy as np

import diffuse
from benchmarks.common import commands
from diffuse import data, pixels
from diffuse.models.autoencoders import open_codec
from diffuse.runs import metrics
from diffuse.scores import spectra

SHOWN = ("psnr", "resized_psnr", "histogram_error", "spectrum_error")
_PICTURE_LOSSES = {"l1": (0.0, 0.0), "perceptual": (0.1, 0.0), "adversarial": (0.1, 0.3)}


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


def pictures(args: argparse.Namespace, settings: dict[str, object]) -> None:
    """Scores each loss's round trips of held-out pictures."""
    val = data.open_dataset(args.data, split="val")
    real = val.read(np.linspace(0, len(val) - 1, args.samples).astype(int))["image"]
    for name, (perceptual, adversarial) in _PICTURE_LOSSES.items():
        run = args.folder / f"{name}_seed_{args.seed}"
        trained(
            "vae", run, settings | {"aux.perceptual": perceptual, "aux.adversarial": adversarial}
        )
        codec = open_codec(str(run))
        decoded = np.asarray(pixels.to_bytes(codec.decode(codec.normalise(codec.encode(real)[0]))))
        found = diffuse.score(real, decoded, features=args.features, metrics=["fd"])
        spectrum = spectra.distances(real, decoded)["spectrum_error"]
        print(f"  fd {found['fd']:.4g}, spectrum_error {spectrum:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("part", choices=("pictures", "fields", "volumes", "latents"))
    add("--data", required=True, help="pictures with two splits, a NetCDF file, or NIfTI files")
    add("--folder", type=pathlib.Path, default=pathlib.Path("runs/autoencoders"))
    add("--seed", type=int, default=0)
    add("--latent_channels", type=int, default=4)
    add("--steps", type=int, help="of the autoencoder (default: as it ships)")
    add("--voxel_steps", type=int, default=2000)
    add("--latent_steps", type=int, default=1000)
    add("--samples", type=int, default=64, help="scored against held-out data")
    add("--features", default="dinov2-small@112", help="in which pictures are scored")
    args = parser.parse_args()

    kind = "fields" if args.part == "fields" else "volumes"
    common: dict[str, object] = {"aux.data": args.data, "seed": args.seed}
    own = {"aux.latent_channels": args.latent_channels}
    own |= {"num_train_steps": args.steps} if args.steps else {}
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.part == "pictures":
        return pictures(args, common | own)
    if kind == "volumes":  # None of these is among the 15 that the settings were chosen on.
        common["train_ds.hold_out"] = 20
    codec = args.folder / f"{kind}_{args.latent_channels}_channels_seed_{args.seed}"
    trained(f"vae:{kind}", codec, common | own)
    if args.part != "latents":
        return
    common |= {"evals.samples.every": None, "evals.fid.held_out": True}
    common |= {"aux.eval_samples": args.samples}
    on_latents = {"train_ds.codec": codec, "train_ds.cache": True}
    # The config's shifts towards noise suit voxels, which repeat their neighbours.
    on_latents |= {"model.objective.times.shift": 1.0, "model.sampler.grid.shift": 1.0}
    for name, steps, overrides in [
        (f"voxels_seed_{args.seed}", args.voxel_steps, common),
        (f"latents_of_{codec.name}", args.latent_steps, common | on_latents),
    ]:
        run = args.folder / f"{name}_{steps}_steps"
        trained("volumes", run, overrides | {"num_train_steps": steps}, "--eval_names=fid")


if __name__ == "__main__":
    main()
