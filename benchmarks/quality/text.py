"""Trains the text config, and checks by rule that it follows captions that it never saw.

    python -m benchmarks.quality.text shapes
    python -m benchmarks.quality.text emoji --data=emoji.zip

A finished run in runs/text_benchmark/ is only measured again.
"""

import argparse
import pathlib
import re
from collections.abc import Sequence

import numpy as np

import diffuse
from benchmarks.common import commands
from benchmarks.quality.shape_reading import read_scene
from diffuse import data, pictures, pixels
from diffuse.data.sources import captioned_shapes as scenes

TONES = ("light", "medium-light", "medium", "medium-dark", "dark")
EMOJI = {"num_train_steps": 12_000}


def trained(args: argparse.Namespace, overrides: dict[str, object]) -> diffuse.Model:
    overrides = overrides | {"seed": args.seed}
    overrides |= {"num_train_steps": args.steps} if args.steps else {}
    minutes = commands.train("text", folder(args), overrides=overrides) / 60
    print(f"Training took {minutes:.1f} processor minutes.")
    return diffuse.load(folder(args))


def folder(args: argparse.Namespace) -> pathlib.Path:
    return pathlib.Path(f"runs/text_benchmark/{args.job}-{args.seed}")


def show(args: argparse.Namespace, images: np.ndarray, prompts: Sequence[str]) -> None:
    chosen = np.linspace(0, len(images) - 1, 14).astype(int)
    cards = pictures.with_captions(images[chosen], [prompts[index] for index in chosen])
    pixels.write_png(folder(args) / "benchmark.png", pixels.grid(cards, columns=7))


def shapes(args: argparse.Namespace) -> None:
    model = trained(args, {})
    for held_out, count in ((False, 2), (True, 10)):
        combinations = scenes.combinations(held_out=held_out)
        wanted = [combination for combination in combinations for _ in range(count)]
        prompts = [c.captions[index % len(c.captions)] for index, c in enumerate(wanted)]
        images = model.sample(prompt=prompts, guidance=args.guidance)
        found = [read_scene(image) for image in images]
        right = np.array(
            [
                [a == b for a, b in zip(c, f or "???", strict=True)]
                for c, f in zip(wanted, found, strict=True)
            ]
        )
        print(
            f"{'unseen' if held_out else 'trained'}: {right.all(axis=1).mean():.1%} of "
            f"{len(wanted)} right; colour, shape and place: {np.round(right.mean(axis=0), 3)}; "
            f"{found.count(None)} are no clean shape"
        )
    show(args, images, prompts)
    real = data.open_dataset(scenes.NAME, split="val", extra_fields=["text"]).read(range(96))
    named = {c.captions: c for c in combinations}
    agree = [
        read_scene(x) == named[texts] for x, texts in zip(real["image"], real["text"], strict=True)
    ]
    print(f"real images: {np.mean(agree):.1%} of {len(agree)} right")


def in_every_tone(caption: str) -> list[str]:
    return [re.sub(r"[\w-]+ skin tone", f"{tone} skin tone", caption) for tone in TONES]


def emoji(args: argparse.Namespace) -> None:
    model, splits = trained(args, EMOJI | {"aux.data": args.data}), {}
    for split in ("train", "val"):
        part = data.open_dataset(args.data, image_size=32, split=split, extra_fields=["text"])
        examples = part.read(range(len(part)))
        splits[split] = {
            texts[0]: x for texts, x in zip(examples["text"], examples["image"], strict=True)
        }
    real, unseen = splits["train"] | splits["val"], list(splits["val"])
    # Settings are chosen on these, so that `val` is not tuned on.
    seen = [
        [c for c in in_every_tone(caption) if c != caption][n % 4]
        for n, caption in enumerate(unseen)
    ]
    for name, prompts in (("train", seen), ("val", unseen)):
        images = model.sample(prompt=prompts, guidance=args.guidance)
        tones = np.array([[real[c] for c in in_every_tone(p)] for p in prompts], np.float32)
        nearest = np.square(tones - images[:, None]).sum(axis=(2, 3, 4)).argmin(axis=1)
        off = nearest - [in_every_tone(prompt).index(prompt) for prompt in prompts]
        print(
            f"{name}: {np.mean(off == 0):.1%} of {len(prompts)} are nearest to their own tone, "
            f"and {np.mean(abs(off) <= 1):.1%} within one (chance: 20%)"
        )
    show(args, images, prompts)


JOBS = {job.__name__: job for job in (shapes, emoji)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", default="emoji.zip")
    parser.add_argument("--steps", type=int, help="By default, the job's own.")
    parser.add_argument("--guidance", type=float, help="By default, the config's own.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    JOBS[args.job](args)


if __name__ == "__main__":
    main()
