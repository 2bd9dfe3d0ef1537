"""diffuse's side of throughput.py: its own loss, weight average and sampler, without Kauldron."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cifar_unet
import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import (
    CLASSES,
    DECAY,
    GUIDANCE,
    LEARNING_RATE,
    SHAPES,
    Jobs,
    Shape,
    peak_host_bytes,
    serve,
)

from diffuse import diffusion, nn
from diffuse.models.weights import NETWORK
from diffuse.nn import matmul
from diffuse.optim import averages
from diffuse.tasks.generation import Generation
from diffuse.utils import runtime
from diffuse.utils.trees import Params

Batch = dict[str, Any]
ADAMW = optax.adamw(LEARNING_RATE, weight_decay=0)


class State(NamedTuple):
    step: jax.Array
    params: Params
    moments: optax.OptState
    averaged: Params


def start(params: Params, optimizer: optax.GradientTransformation = ADAMW) -> State:
    return State(jnp.int32(0), params, optimizer.init(params), averages.start(params))


def update(
    task: Generation,
    state: State,
    batch: Batch,
    optimizer: optax.GradientTransformation = ADAMW,
    average: averages.Average = averages.EMA(DECAY),
) -> tuple[State, jax.Array]:
    """Returns the next state, and the loss."""
    key = jax.random.fold_in(jax.random.key(0), state.step)

    def loss_of(params: Params) -> jax.Array:
        rngs = {"default": key, "dropout": key}
        return task.apply({"params": params}, batch, rngs=rngs)["loss"].mean()

    loss, gradient = jax.value_and_grad(loss_of)(state.params)
    updates, moments = optimizer.update(gradient, state.moments, state.params)
    params, step = optax.apply_updates(state.params, updates), state.step + 1
    return State(
        step, params, moments, averages.update(average, state.averaged, params, step)
    ), loss


def jitted_update(task: Generation) -> jax.stages.Wrapped:
    return jax.jit(functools.partial(update, task), donate_argnums=0)


def _unet() -> nn.UNet:
    from diffuse.convert import diffusers_config, diffusers_unet

    return diffusers_unet.read(diffusers_config.Config(cifar_unet.CONFIG, "cifar_unet.py"))[0]


def task_of(shape: Shape, **options: object) -> Generation:
    given = {name: getattr(shape, name) for name in ("patch", "width", "depth", "heads", "dtype")}
    guidance = diffusion.Guidance(GUIDANCE)
    network = _unet() if shape.unet else nn.DiT(**given, **options)
    return Generation(
        network=network.clone(num_classes=CLASSES, null_class=True),
        sampler=diffusion.Sampler("euler", shape.sample_steps, guidance=guidance),
        image_shape=(shape.size, shape.size, shape.channels),
        class_names=tuple(map(str, range(CLASSES))),
    )


def batch_of(shape: Shape) -> Batch:
    sizes = shape.batch, shape.size, shape.size, shape.channels
    images = np.random.default_rng(0).integers(256, size=sizes, dtype=np.uint8)
    return {"image": images, "label": np.arange(shape.batch, dtype=np.int32) % CLASSES}


def random_weights(task: Generation) -> Params:
    """As large as the peer's. A new DiT's zeros would let a GPU run cooler, and so faster."""
    shapes = jax.eval_shape(task.description.init_params, jax.random.key(0))
    random = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        inputs = np.prod(leaf.shape[:-1] or leaf.shape).item()
        return jax.device_put((2 * random.random(leaf.shape, np.float32) - 1) * inputs**-0.5)

    return {NETWORK: jax.tree.map(draw, shapes)}


def trainer(step: Callable[..., Any], state: State, shape: Shape) -> Callable[[], None]:
    """Returns the job of training with a compiled `update`, which donates its state."""
    batch = batch_of(shape)

    def train() -> None:
        nonlocal state
        with matmul.in_bfloat16(shape.rounded):
            for _ in range(shape.updates):
                state, _ = step(state, batch)
        jax.block_until_ready(state)

    return train


def work(shape: Shape) -> Jobs:
    task = task_of(shape)
    params, count = random_weights(task), shape.images("sample")

    @functools.cache  # Until then, the peak of memory is that of sampling.
    def training() -> Callable[[], None]:
        return trainer(jitted_update(task), start(params), shape)

    # Training uses the weights up, so all sampling comes before it.
    return {
        "sample": lambda: task.trained(params).sample(count, batch_size=count),
        "train": lambda: training()(),
    }


def dense_products(shape: Shape) -> Jobs:
    """The products of the blocks' dense layers alone. They bound what else could be saved."""
    rows, width = shape.batch * (shape.size // shape.patch) ** 2, shape.width
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    ones = functools.partial(jnp.ones, dtype=shape.dtype)
    pairs = [(ones((rows, layer[0])), ones(layer)) for layer in layers]
    block = jax.jit(lambda pairs: [tokens @ weights for tokens, weights in pairs])

    def run(work: str) -> None:
        for _ in range(shape.passes(work) * shape.depth):
            jax.block_until_ready(block(pairs))

    return {f"{work} products": functools.partial(run, work) for work in ("train", "sample")}


def peak_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_bytes()


def main(shape: Shape) -> None:
    runtime.configure()
    platform = jax.default_backend()
    square = jax.random.normal(jax.random.key(0), (shape.product_side(platform),) * 2, shape.dtype)
    jobs = {"product": lambda: (square @ square).block_until_ready()} | work(shape)
    # On an accelerator, they would time the waits between such small programs.
    has_ceiling = platform == "cpu" and not (shape.unet or shape.rounded)
    serve(platform, jobs | (dense_products(shape) if has_ceiling else {}), peak_bytes)


if __name__ == "__main__":
    main(SHAPES[sys.argv[1]])
