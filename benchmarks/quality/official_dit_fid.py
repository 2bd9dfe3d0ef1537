"""Imports the official DiT-XL/2, samples as its paper did, and compares the FID with 2.27.

It needs a GPU, and two files that you download first:

    https://dl.fbaipublicfiles.com/DiT/models/DiT-XL-2-256x256.pt
    https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet/256/VIRTUAL_imagenet256_labeled.npz

    python -m benchmarks.quality.official_dit_fid \\
        DiT-XL-2-256x256.pt VIRTUAL_imagenet256_labeled.npz

The autoencoder and Inception are downloaded on first use. The samples take 10 GB in --workdir,
and a second run reuses them.

THE REAL RUN HAS NOT BEEN DONE. The script has run only on a tiny checkpoint with random weights.
"""

import argparse
import contextlib
import hashlib
import io
import json
import pathlib
import sys

import numpy as np

from diffuse.cli.main import main as diffuse_main

# The settings and the result for DiT-XL/2-G at 256×256, in arXiv 2212.09748.
_SAMPLER = {"solver": "ddpm", "steps": 250, "guidance": 1.5, "guidance_channels": 3}
_PAPER_FID, _PAPER_COUNT = 2.27, 50_000


def diffuse(*arguments: object, **flags: object) -> None:
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    if status := diffuse_main([*map(str, arguments), *given]):
        sys.exit(status)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=pathlib.Path)
    parser.add_argument("reference", help="ADM's reference batch, or any real images")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/official_dit")
    parser.add_argument("--num", type=int, default=_PAPER_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--num_heads", type=int)
    parser.add_argument("--codec", default="stabilityai/sd-vae-ft-ema")
    parser.add_argument("--features", default="inception")
    args = parser.parse_args()
    if not pathlib.Path(args.reference).exists():
        parser.error(f"There is no {args.reference}. Download it before hours go into sampling.")
    return args


def main() -> None:
    args = parse_arguments()
    # Earlier work is reused only if it came from the same inputs.
    inputs = repr((args.checkpoint.resolve(), args.num_heads, args.codec))
    folder = args.workdir / hashlib.sha256(inputs.encode()).hexdigest()[:8]
    model, samples = folder / "model", folder / f"samples_{args.num}_seed_{args.seed}.npz"
    if not model.exists():
        flags = {"format": "dit", "num_heads": args.num_heads, "codec": args.codec}
        diffuse("import", args.checkpoint, model, **flags)
    if not samples.exists():
        # The paper draws labels at random. Equal numbers of each class would lower the FID.
        classes = json.loads((model / "model.json").read_text())["class_names"]
        labels = ",".join(np.random.default_rng(args.seed).choice(classes, args.num))
        flags = {"num": args.num, "seed": args.seed, "batch_size": args.batch_size}
        diffuse("sample", model, out=samples, labels=labels, **flags, **_SAMPLER)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        diffuse("score", args.reference, samples, "--json", features=args.features)
    scores = json.loads(printed.getvalue())
    print(f"{scores['fd_name']} of {args.num:,} samples: {scores['fd']:.3f}")
    if scores["fd_name"] == "fid" and args.num == _PAPER_COUNT:
        print(
            f"The paper reports {_PAPER_FID}; the difference is {scores['fd'] - _PAPER_FID:+.3f}."
        )
    else:
        print(f"Only the FID of {_PAPER_COUNT:,} samples compares with the paper's {_PAPER_FID}.")


if __name__ == "__main__":
    main()
