"""The `training` part of accelerator.py: a short run on colour photos, without Kauldron."""

import functools
import itertools
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax_side
import numpy as np
import optax
from workloads import Row

from diffuse import diffusion, nn, optim, pixels
from diffuse.data import open_dataset
from diffuse.models import export
from diffuse.models.weights import NETWORK
from diffuse.optim import optimizers
from diffuse.tasks.generation import Generation
from diffuse.utils import runtime

_MOST_IMAGES = 200_000  # They all stay on the device.
_GRID = 64
_SECONDS_TO_WRITE = 10
_SECONDS_BETWEEN_ROWS = 20


class Recipe(NamedTuple):
    """`optimizer` takes the fraction of the run that is done."""

    task: Generation
    optimizer: Callable[[jax.Array], optax.GradientTransformation]
    average: optim.Average
    batch_size: int


def recipe(image_shape: tuple[int, int, int], class_names: tuple[str, ...], quick: bool) -> Recipe:
    """The model and optimiser of configs/photos.py, at a batch that keeps a GPU busy."""
    sizes = (4, 16, 1, 2) if quick else (4, 128, 6, 4)
    network = nn.DiT(
        **dict(zip(("patch", "width", "depth", "heads"), sizes, strict=True)),
        mlp_ratio=3.0,
        rms_norm=True,
        swiglu=True,
        rope=True,
        class_std=0.5,
        auxiliary_after=1,
        num_classes=len(class_names),
        null_class=bool(class_names),
    )
    task = Generation(
        network=network,
        process=diffusion.Process(clock=diffusion.LinearClock(scale=1000.0)),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(mean=0.2, deviation=1.3),
            label_dropout=0.1,
            auxiliary_weight=0.03,
        ),
        sampler=diffusion.Sampler(
            "dpmpp_2m",
            2 if quick else 16,
            guidance=diffusion.Guidance(2.6 if class_names else 1.0, interval=(0.3, 0.75)),
            internal_guidance=diffusion.InternalGuidance(1.3, (0.2, 1.0)),
        ),
        image_shape=image_shape,
        class_names=class_names,
    )
    rate = optim.trapezoid(peak=1e-2 if quick else 6e-3, steps=1000, cool_down=0.9)
    return Recipe(
        task,
        lambda done: optim.muon(rate(999 * done), weight_decay=0.1, turbo=True),
        optim.PowerEMA(length=0.05),
        batch_size=16 if quick else 256,
    )


def train(data: str | None, out: pathlib.Path, end: float, quick: bool) -> Iterator[Row]:
    """Trains until just before `end`, by the clock. Its learning rate follows the clock too."""
    runtime.configure()
    dataset = open_dataset(data or "fashion_mnist", image_size=8 if quick else 32)
    chosen = np.random.default_rng(0).permutation(len(dataset))[: 256 if quick else _MOST_IMAGES]
    examples = jax.device_put(dataset.read(np.sort(chosen)))
    plan = recipe(dataset.info.image_shape, dataset.info.class_names, quick)
    task, step = plan.task, jax.jit(functools.partial(_update, plan), donate_argnums=0)

    def draw(state: jax_side.State) -> np.ndarray:
        return task.trained(state.averaged).sample(_GRID)

    # Both programs are compiled and run first, so that the time that is left is known.
    state, _ = step(jax.jit(functools.partial(_start, plan))(), examples, 0.0)
    draw(state)
    started = last_row = time.time()
    seconds, done, losses = end - _SECONDS_TO_WRITE - started, 0.0, []
    if seconds <= 0:
        yield {"error": "Compiling left no time to train. With --parts it gets longer."}
        return
    for turn in itertools.count(1):
        for _ in range(10):
            state, loss = step(state, examples, done)
            losses.append(loss)
        loss.block_until_ready()  # The clock means nothing while updates are queued.
        now = time.time()
        done = turn / 4 if quick else (now - started) / seconds
        if turn == 1 or done >= 1 or now - last_row > _SECONDS_BETWEEN_ROWS:
            updates, mean = int(state.step), float(np.mean(jax.device_get(losses)))
            rate = (updates - 1) * plan.batch_size / (now - started)
            yield {"step": updates, "loss": mean, "images_a_second": rate}
            last_row, losses = now, []
        if done >= 1:
            break
    export.write(task.trained(state.averaged), out / "export", {})
    pixels.write_png(out / "grid.png", pixels.grid(draw(state)))
    written = {"export": str(out / "export"), "grid": str(out / "grid.png")}
    yield written | {"data": dataset.info.name, "peak_bytes": jax_side.peak_bytes()}


def _start(plan: Recipe) -> jax_side.State:
    params = {NETWORK: plan.task.description.init_params(jax.random.key(0))}
    with optimizers.with_outer_layers({NETWORK: plan.task.network.traits().outer_layers}):
        return jax_side.start(params, plan.optimizer(0.0))


def _update(
    plan: Recipe, state: jax_side.State, examples: jax_side.Batch, done: jax.Array
) -> tuple[jax_side.State, jax.Array]:
    pick, flip = jax.random.split(jax.random.fold_in(jax.random.key(1), state.step))
    rows = jax.random.randint(pick, (plan.batch_size,), 0, len(examples["label"]))
    images, flipped = examples["image"][rows], jax.random.bernoulli(flip, shape=rows.shape)
    images = jnp.where(flipped[:, None, None, None], images[:, :, ::-1], images)
    batch = {"image": images, "label": examples["label"][rows]}
    with optimizers.with_outer_layers({NETWORK: plan.task.network.traits().outer_layers}):
        return jax_side.update(plan.task, state, batch, plan.optimizer(done), plan.average)
