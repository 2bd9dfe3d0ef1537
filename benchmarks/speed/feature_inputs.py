"""Makes what `features.py` works on, in the current folder, from any set of pictures."""

import dataclasses
import functools
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import PIL.Image

import diffuse
from benchmarks.speed.features import FIRST_STEPS, PHOTOS, SIZE
from diffuse import conditions, data
from diffuse.convert import diffusers_networks, diffusers_scheduler
from diffuse.convert.diffusers_config import Config
from diffuse.convert.pipeline_export import write_for_diffusers
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.utils import files

_STORED_SIZE, _CLASSES, _MOST_READ = (96, 72), 7, 500
_CAPTION = "a wide wet street under grey trees with two parked vans and people at dusk"


@functools.cache
def _pictures(source: str) -> np.ndarray:
    dataset = data.open_dataset(source, image_size=_STORED_SIZE[::-1], channels=3)
    return dataset.read(range(min(len(dataset), _MOST_READ)), fields=["image"])["image"]


def _crops(source: str, count: int, size: tuple[int, int], seed: int) -> list[PIL.Image.Image]:
    """No two are alike, so that no cache can help."""
    pictures, random = _pictures(source), np.random.default_rng(seed)
    boxes = random.uniform(0, 12, (count, 4)) + np.r_[0, 0, np.subtract(_STORED_SIZE, 12)]
    return [
        PIL.Image.fromarray(pictures[index % len(pictures)]).resize(size, box=tuple(box))
        for index, box in enumerate(boxes)
    ]


def photos(source: str, count: int) -> None:
    """JPEGs in class folders."""
    for index, picture in enumerate(_crops(source, count, _STORED_SIZE, count)):
        folder = pathlib.Path(f"photos_{count}/class_{index % _CLASSES}")
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{index}.jpg")


def arrays(source: str, count: int) -> None:
    """Images of the models' size, and every kind of condition for them."""
    images, random = np.stack(_crops(source, count, SIZE[::-1], 0)), np.random.default_rng(count)
    grey, folder = images.mean(axis=-1).astype(np.uint8), pathlib.Path(f"arrays_{count}")
    found = {"images": images, "grey": grey[..., None], "small": images[:, ::4, ::4]}
    found |= {"maps": grey // 52, "holes": grey > np.median(grey, axis=(1, 2), keepdims=True)}
    folder.mkdir()
    for name, values in (found | {"vectors": images.mean(axis=(1, 2), dtype="f4")}).items():
        np.save(folder / name, values)
    texts = (" ".join(random.choice(_CAPTION.split(), random.integers(3, 14))) for _ in images)
    (folder / "prompts.txt").write_text("\n".join(texts))


def _random_weights(description: Description) -> diffuse.Model:
    random = np.random.default_rng(0)

    def normal(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        inputs = np.prod(leaf.shape[:-1] or leaf.shape).item()
        return random.standard_normal(leaf.shape, np.float32) * inputs**-0.5

    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    return diffuse.Model(description, jax.tree.map(normal, shapes))


def conditioned(name: str) -> None:
    """The run's model with a condition. Its time does not depend on its weights."""
    kinds = {
        "text": conditions.Text(width=512),
        "paired": conditions.PairedImage(shape=(*SIZE, 1)),
        "map": conditions.ClassMap(shape=SIZE, ids=tuple(range(5))),
        "superres": conditions.LowResolution(shape=(*SIZE, 3)),
        "inpaint": conditions.KnownPixels(shape=(*SIZE, 3)),
        "vector": conditions.Vector(mean=(128.0,) * 3, std=(50.0,) * 3),
    }
    _write_changed(name, conditions=(kinds[name],))


def latents() -> None:
    """The run's model, on the latents of Stable Diffusion's autoencoder."""
    _write_changed("latents", codec=StableDiffusionVAE())


def _write_changed(out: str, **changes: Any) -> None:
    changed = dataclasses.replace(Description.read(files.absolute("run")), **changes)
    export.write(_random_weights(changed), out, {})


def ddpm(millions: int) -> None:
    """A U-Net of about that many weights, as a model and as a pipeline of diffusers."""
    width = 32 * max(round(0.67 * millions**0.5), 1)
    widths = {"block_out_channels": [width, *[2 * width] * 3], "sample_size": 32}
    network, shape = diffusers_networks.read_unet(Config(widths, "The U-Net"))
    process, sampler = diffusers_scheduler.read(Config({}, "The scheduler"), "ddpm", 1000, False)
    made = _random_weights(Description(network, process, shape, sampler=sampler))
    export.write(made, f"ddpm_{millions}", {})
    write_for_diffusers(made, f"pipeline_{millions}")


def run() -> None:
    """The default config, paused after its first steps."""
    overrides = {"aux.image_size": SIZE, "stop_after_steps": FIRST_STEPS}
    diffuse.train("dit", PHOTOS, "run", overrides)


def forecaster() -> None:
    diffuse.train("forecast", None, "forecaster", {"stop_after_steps": FIRST_STEPS, "evals": {}})


def runs(count: int) -> None:
    for index in range(count):
        shutil.copytree("run", f"runs_{count}/{index}")


def sweep() -> None:
    rates = "def sweep():\n    return [{'aux.learning_rate': rate} for rate in (0.01, 0.003)]\n"
    pathlib.Path("sweep.py").write_text(rates)


def make(source: str, *names: str) -> None:
    """Makes each of the files, in order. `photos_50` is made by `photos(source, 50)`."""
    makers: dict[str, Callable[..., None]] = {
        "photos": functools.partial(photos, source),
        "arrays": functools.partial(arrays, source),
        "run": run,
        "runs": runs,
        "forecaster": forecaster,
        "ddpm": ddpm,
        "latents": latents,
        "sweep.py": sweep,
    }
    for name in names:
        kind, *counts = name.split("_")
        makers.get(kind, functools.partial(conditioned, kind))(*map(int, counts))
