"""diffuse's side of throughput.py: the trainer's step and `Model.sample`, from configs/flow.py."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.common import steps
from benchmarks.common.timing import Job, peak_host_bytes
from benchmarks.speed.workloads import CLASSES, DECAY, GUIDANCE, LEARNING_RATE, SHAPES, Shape, serve
from diffuse import nn, optim, training
from diffuse.models.device_weights import read_only

# workloads.CIFAR_UNET, as `diffuse import` reads it.
_UNET = nn.UNet(
    multipliers=(1, 2, 2, 2),
    blocks_per_level=2,
    dropout=0.0,
    dtype="float32",
    design=nn.UNetDesign(
        divisor=1.0,
        middle_divisor=1.0,
        groups=32,
        decoder_attention_levels=(1,),
        down_convolutions=(1, 2, 3),
        up_convolutions=(1, 2, 3),
        down_padding=0,
        project_resampled=False,
        class_table=True,
    ),
)


def trainer_of(shape: Shape, **options: object) -> training.Trainer:
    """`flow` with the shape's network, and the optimiser and EMA that the peer has too."""
    sizes = {name: getattr(shape, name) for name in ("patch", "width", "depth", "heads", "dtype")}
    overrides = {
        "aux.data": f"synthetic:{shape.size}x{shape.size}x{shape.channels}:{CLASSES}",
        "aux.image_size": shape.size,
        "aux.batch_size": shape.batch,
        "aux.sample_steps": shape.sample_steps,
        "aux.guidance": GUIDANCE,
        "model.network": _UNET if shape.unet else nn.DiT(**sizes, **options),
        "averages.ema": optim.EMA(DECAY, warm_up=False),
        "bfloat16_products": shape.rounded,
    }
    trainer = steps.trainer_of("flow", overrides)
    return trainer.replace(optimizer=optax.adamw(LEARNING_RATE, weight_decay=0))


def random_weights(trainer: training.Trainer) -> Any:
    """As large as the peer's. A new DiT's zeros would let a GPU run cooler, and so faster."""
    random = np.random.default_rng(0)

    def uniform(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        inputs = np.prod(leaf.shape[:-1] or leaf.shape).item()
        return (2 * random.random(leaf.shape, np.float32) - 1) * inputs**-0.5

    return jax.tree.map(uniform, trainer.state_shapes.params)


def training_job(trainer: training.Trainer, shape: Shape) -> Job:
    """AdamW's state starts as zeros, so nothing need be compiled to make it."""
    shapes = trainer.state_shapes
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    state = zeros.replace(params=random_weights(trainer))
    state = jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, shapes))
    return steps.updates(trainer, shape.updates, state)


def work(shape: Shape) -> dict[str, Job]:
    trainer, count = trainer_of(shape), shape.images("sample")

    # Each keeps its weights only while it is timed, so that the peaks of memory are its own.
    @functools.lru_cache(1)
    def job(name: str) -> Job:
        if name == "train":
            return training_job(trainer, shape)
        model = trainer.model.trained(read_only(random_weights(trainer)))  # As `load` gives.
        return functools.partial(model.sample, count, batch_size=count)

    return {"sample": lambda: job("sample")(), "train": lambda: job("train")()}


def dense_matmuls(shape: Shape) -> dict[str, Job]:
    """The matmuls of the blocks' dense layers alone. They bound what else could be saved."""
    rows, width = shape.batch * (shape.size // shape.patch) ** 2, shape.width
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    ones = functools.partial(jnp.ones, dtype=shape.dtype)
    pairs = [(ones((rows, layer[0])), ones(layer)) for layer in layers]
    block = jax.jit(lambda pairs: [tokens @ weights for tokens, weights in pairs])

    def run(work: str) -> None:
        for _ in range(shape.passes(work) * shape.depth):
            jax.block_until_ready(block(pairs))

    return {f"{work} matmuls": functools.partial(run, work) for work in ("train", "sample")}


def peak_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_bytes()


def main(shape: Shape) -> None:
    platform = jax.default_backend()
    square = jax.random.normal(jax.random.key(0), (shape.matmul_side(platform),) * 2, shape.dtype)
    jobs = {"matmul": lambda: (square @ square).block_until_ready()} | work(shape)
    # On an accelerator, they would time the waits between such small programs.
    has_ceiling = platform == "cpu" and not (shape.unet or shape.rounded)
    serve(platform, jobs | (dense_matmuls(shape) if has_ceiling else {}), peak_bytes)


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]])
