"""Measures inpainting and inversion on images that a run never trained on.

python kd_main.py --cfg=dit --cfg.train_ds.hold_out=320 --workdir=runs/held_out
python -m benchmarks.quality.editing runs/held_out --halves bottom right [--picture=edit.png]
python -m benchmarks.quality.editing runs/held_out --invert
"""

import argparse

import numpy as np
from kauldron import konfig

import diffuse
from diffuse import pixels
from diffuse.config.run_config import stored_config

HALVES = {"bottom": np.s_[14:], "top": np.s_[:14], "right": np.s_[:, 14:], "left": np.s_[:, :14]}


def inpainting(
    model: diffuse.Model, images: np.ndarray, labels: np.ndarray, halves: list[str]
) -> None:
    """How much closer to the truth `edit --mask` is than a plain sample."""
    plain = model.sample(len(images), labels)
    print(f"Mean absolute error in the hidden half of {len(images)} images, in grey levels")
    for name in halves:
        mask = mask_of(name)
        edited = model.edit(hidden(images, mask, 0), labels, mask=mask)
        assert np.array_equal(edited[:, ~mask], images[:, ~mask])
        ours, theirs = (np.abs(x - images.astype(float))[:, mask].mean() for x in (edited, plain))
        print(f"{name:<7} edit {ours:.1f}, sample {theirs:.1f}: {1 - ours / theirs:.0%} less")


def inversion(model: diffuse.Model, images: np.ndarray, labels: np.ndarray | None) -> None:
    """How closely `invert` and then `sample` return the images."""
    noise = model.invert(images, labels)
    again = model.sample(noise=noise, labels=labels, solver="heun", guidance=1)
    errors = np.abs(again - images.astype(float)).mean(axis=(1, 2, 3))
    print(f"{len(errors)} images: {errors.mean():.3f} grey levels, and at worst {errors.max():.3f}")


def mask_of(half: str) -> np.ndarray:
    mask = np.zeros((28, 28), bool)
    mask[HALVES[half]] = True
    return mask


def hidden(images: np.ndarray, mask: np.ndarray, value: int) -> np.ndarray:
    return np.where(mask[..., None], np.uint8(value), images)


def picture(model: diffuse.Model, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    masks = np.stack([mask_of(half) for half in HALVES] * (len(images) // len(HALVES)))
    small = np.rint(images.reshape(-1, 7, 4, 7, 4, 1).mean(axis=(2, 4))).astype(np.uint8)
    rows = [
        images,
        hidden(images, masks, 128),
        model.edit(hidden(images, masks, 0), labels, mask=masks),
        small.repeat(4, axis=1).repeat(4, axis=2),
        model.edit(small, labels, upscale=4),
        model.edit(images, labels, strength=0.6),
    ]
    return pixels.grid(np.concatenate(rows), len(images)).repeat(2, axis=0).repeat(2, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="It needs held-out images, of 28×28 unless with --invert.")
    parser.add_argument("--halves", nargs="+", choices=HALVES, default=list(HALVES))
    parser.add_argument("--invert", action="store_true", help="Measures inversion instead.")
    parser.add_argument("--picture", help="Also shows each kind of edit in this PNG file.")
    args = parser.parse_args()
    held_out = konfig.resolve(stored_config(args.run, {})).train_ds.held_out
    batch, model = held_out.read(range(min(len(held_out), 256))), diffuse.load(args.run)
    images, labels = batch["image"], batch["label"]
    if args.invert:
        inversion(model, images, labels if model.class_names else None)
    else:
        inpainting(model, images, labels, args.halves)
    if args.picture:
        pixels.write_png(args.picture, picture(model, images[:16], labels[:16]))


if __name__ == "__main__":
    main()
