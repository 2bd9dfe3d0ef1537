"""What a training step will cost, from shapes and the compiler. It allocates no weights."""

import math
from typing import NamedTuple

import jax

from diffuse.nn.protocol import traits_of
from diffuse.training.base import TrainerBase


class Cost(NamedTuple):
    """FLOPs for the global batch, and bytes on each device. Frozen networks are not counted."""

    flops: float
    state_bytes: int
    working_bytes: int

    def __str__(self) -> str:
        total, state, working = (_scaled(count, "B", 1024) for count in (sum(self[1:]), *self[1:]))
        return (
            f"Compute   {_scaled(self.flops, 'FLOP', 1000)} a step\n"
            f"Memory    {total} a device: {state} of weights, averages and optimiser state, "
            f"{working} while it steps"
        )


def of_a_step(trainer: TrainerBase) -> Cost:
    lowered = trainer.trace_step().lower()
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    state = sum(map(_bytes_on_a_device, jax.tree.leaves(trainer.state_shapes)))
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes
    if (unrolled := _without_loops(trainer)) is not trainer:
        lowered = unrolled.trace_step().lower()
    if cost := lowered.cost_analysis():
        flops = cost["flops"]
    else:  # Some backends count only compiled programs, and those for one device.
        counted = compiled if unrolled is trainer else lowered.compile()
        flops = counted.cost_analysis()["flops"] * jax.device_count()
    return Cost(flops, state, max(total - state, 0))


def _without_loops(trainer: TrainerBase) -> TrainerBase:
    """The compiler counts the body of a loop once."""
    if (unrolled := traits_of(trainer.task.network).unrolled) is not None:
        trainer = trainer.replace(model=trainer.model.clone(network=unrolled))
    return trainer.replace(microbatches=1) if trainer.microbatches > 1 else trainer


def _bytes_on_a_device(leaf: jax.ShapeDtypeStruct) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize


def _scaled(value: float, unit: str, base: int) -> str:
    power = min(int(math.log(max(value, 1), base)), 5)
    prefix = " KMGTP"[power].strip() + "i" * (base == 1024 and power > 0)
    return f"{value / base**power:.4g} {prefix}{unit}"
