"""What a training step will cost, from shapes and the compiler. It allocates no weights."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax

from diffuse.nn.protocol import traits_of
from diffuse.tasks.protocol import network_of
from diffuse.utils import memory

if TYPE_CHECKING:
    from diffuse.training.trainer import Trainer


class Cost(NamedTuple):
    """FLOPs for the global batch, and bytes on each device. The data's encoders are not counted."""

    flops: float
    state_bytes: int
    working_bytes: int

    def __str__(self) -> str:
        sizes, limit = (sum(self[1:]), *self[1:]), memory.device_limit()
        total, state, working = (memory.in_units(size, "B", 1024) for size in sizes)
        verdict = f"\n          That would not fit here: {limit}." if sizes[0] > limit.size else ""
        return (
            f"Compute   {memory.in_units(self.flops, 'FLOP', 1000)} a step\n"
            f"Memory    {total} a device: {state} of weights, averages and optimiser state, "
            f"{working} while it steps{verdict}"
        )


def of_a_step(trainer: "Trainer") -> Cost:
    lowered = trainer.trace_step().lower()
    compiled = lowered.compile()
    held = jax.tree.leaves((trainer.state_shapes, trainer.trainstep.frozen_shapes))
    state = sum(map(_bytes_on_a_device, held))
    total = memory.needed_by(compiled)
    if (unrolled := _without_loops(trainer)) is not trainer:
        lowered = unrolled.trace_step().lower()
    if cost := lowered.cost_analysis():
        flops = cost["flops"]
    else:  # Some backends count only compiled programs, and those for one device.
        counted = compiled if unrolled is trainer else lowered.compile()
        flops = counted.cost_analysis()["flops"] * jax.device_count()
    return Cost(flops, state, max(total - state, 0))


def _without_loops(trainer: "Trainer") -> "Trainer":
    """The compiler counts the body of a loop once."""
    if (unrolled := traits_of(network_of(trainer.task)).unrolled) is not None:
        trainer = trainer.replace(model=trainer.model.clone(network=unrolled))
    return trainer.replace(microbatches=1) if trainer.microbatches > 1 else trainer


def _bytes_on_a_device(leaf: jax.ShapeDtypeStruct) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize


def check_memory(trainer: "Trainer") -> None:
    """Refuses a step that cannot fit. Training reuses what this traces and compiles."""
    batch, shape = trainer.train_ds.batch_size, trainer.train_ds.info.image_shape
    what = f"A training step on {batch:,} examples of {'×'.join(map(str, shape))}"
    advice = "Lower aux.batch_size, aux.image_size or the network's size, or raise microbatches."
    step = trainer.trace_step()
    # Compiling takes a while. A CPU keeps each matmul's result whole for the backward pass, so
    # one that is far too large settles it. An accelerator may compute it in tiles.
    largest = memory.largest_product(step) // jax.device_count()
    if jax.default_backend() == "cpu" and largest > 4 * memory.device_limit().size:
        memory.require(largest, what, advice)
    memory.check(step, what, advice)
