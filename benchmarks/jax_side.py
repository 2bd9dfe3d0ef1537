"""diffuse's side of throughput.py: its own loss, weight average and sampler, without Kauldron."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import (
    CLASSES,
    DECAY,
    GUIDANCE,
    LEARNING_RATE,
    SAMPLE_STEPS,
    SHAPES,
    Jobs,
    Shape,
    product_side,
    serve,
)

from diffuse import diffusion, nn, runtime
from diffuse.optim import averages
from diffuse.tasks.generation import Generation


def work(shape: Shape) -> Jobs:
    sizes = {name: getattr(shape, name) for name in ("patch", "width", "depth", "heads")}
    task = Generation(
        network=nn.DiT(**sizes, num_classes=CLASSES, null_class=True, dtype="float32"),
        sampler=diffusion.Sampler("euler", SAMPLE_STEPS, guidance=diffusion.Guidance(GUIDANCE)),
        image_shape=(shape.size, shape.size, shape.channels),
        class_names=tuple(map(str, range(CLASSES))),
    )
    images = np.random.default_rng(0).integers(256, size=(shape.batch, *task.image_shape))
    batch = {"image": images.astype(np.uint8), "label": np.arange(shape.batch) % CLASSES}
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0)

    @jax.jit
    def start() -> tuple[Any, ...]:
        params = task.init(jax.random.key(0), batch)["params"]
        return 0, params, optimizer.init(params), averages.start(params)

    def update(state: tuple[Any, ...], batch: dict[str, Any]) -> tuple[Any, ...]:
        step, params, moments, averaged = state
        key = jax.random.fold_in(jax.random.key(0), step)
        rngs = {"default": key, "dropout": key}
        gradient = jax.grad(lambda p: task.apply({"params": p}, batch, rngs=rngs)["loss"].mean())
        updates, moments = optimizer.update(gradient(params), moments, params)
        params = optax.apply_updates(params, updates)
        averaged = averages.update(averages.EMA(DECAY), averaged, params, step + 1)
        return step + 1, params, moments, averaged

    state, compiled = start(), jax.jit(update, donate_argnums=0)

    def train() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, batch))

    def sample() -> object:
        count = shape.images("sample")
        return task.trained(state[-1]).sample(count, batch_size=count)

    return {"train": train, "sample": sample}


def dense_products(shape: Shape) -> Jobs:
    """The products of the blocks' dense layers alone. They bound what else could be saved."""
    rows, width = shape.batch * (shape.size // shape.patch) ** 2, shape.width
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    pairs = [(jnp.ones((rows, layer[0])), jnp.ones(layer)) for layer in layers]
    block = jax.jit(lambda pairs: [tokens @ weights for tokens, weights in pairs])

    def passes(count: int) -> Callable[[], None]:
        def run() -> None:
            for _ in range(count * shape.depth):
                jax.block_until_ready(block(pairs))

        return run

    # The backward pass has two products for each one of the forward pass.
    return {"train products": passes(3), "sample products": passes(SAMPLE_STEPS)}


def main(shape: Shape) -> None:
    runtime.configure()
    platform = jax.default_backend()
    square = jax.random.uniform(jax.random.key(0), (product_side(platform),) * 2)
    jobs: Jobs = {"product": lambda: (square @ square).block_until_ready()}
    serve(platform, jobs | work(shape) | dense_products(shape))


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]])
