"""What the core expects of a network, and the names of its arrays.

Within one call, axes of the same name have the same size.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Shaped

from diffuse.errors import UserError, suggest

Batched = Float[Array, "batch *example"]
"""A batch in the model's space, or noise for one. Images are (batch, height, width, channels)."""
Widened = Batched | Float[Array, "batch *example _more"]
"""As `Batched`, or with a further axis where the process has one, such as the logits of tokens."""
PerExample = Float[Array, " batch"]
Scalar = Float[Array, ""]
Count = int | np.integer | Integer[Array, ""]
"""A whole number that may be traced."""
Times = Scalar | PerExample
"""One time for the whole batch, or one for each example."""
Elementwise = Float[Array, "*shape"]
"""For a function that treats each number on its own."""


CLASS = "label"
"""The key of the class among a model's several conditions."""
GUIDANCE = "guidance_input"
"""The key under which a network that learns its guidance is given it. See `with_guidance`."""
AUGMENTATION = "augmentation_input"
"""The key of the nine numbers with which `Augmented` tells a network what it did."""
MISSING = "missing_values"
"""The key of the booleans that mark where examples have no value, if the data has such gaps."""
AREAS = "cell_areas"
"""The key of the weight of each value in the loss, where a grid's cells differ in size."""
Labels = Integer[Array, " batch"] | dict[str, Shaped[Array, "batch ..."]]
"""What each example is conditioned on: its class number alone, or each condition by name."""
Nulls = int | dict[str, ArrayLike]
"""What stands for no label, or for each condition when it is left out."""
Role = Literal["modulation", "input", "context"]
"""Whether a condition modulates the network, joins its input, or is attended to."""


@jax.tree_util.register_pytree_node_class
class Conditions(dict[str, Array]):
    """The `labels` of a network that has conditions: each by name, and their `roles`."""

    def __init__(self, values: Mapping[str, Array], roles: Mapping[str, Role]) -> None:
        super().__init__(values)
        self.roles = dict(roles)

    def tree_flatten(self) -> tuple[tuple[dict[str, Array]], tuple[tuple[str, Role], ...]]:
        return (dict(self),), tuple(self.roles.items())

    @classmethod
    def tree_unflatten(
        cls, roles: tuple[tuple[str, Role], ...], children: tuple[dict[str, Array]]
    ) -> Self:
        return cls(children[0], dict(roles))


def roles_in(labels: Mapping[str, Array], example_rank: int) -> dict[str, Role]:
    """Returns the role of each condition but the class, in the order of their names."""
    declared = labels.roles if isinstance(labels, Conditions) else {}
    return {
        name: declared.get(name) or usual_role(name, value.ndim - 1, example_rank)
        for name, value in sorted(labels.items())
        if name not in (CLASS, GUIDANCE, AUGMENTATION, AREAS)
    }


def usual_role(name: str, rank: int, example_rank: int) -> Role:
    """Returns the only role that a condition with this many axes can have."""
    fitting = [role for role in get_args(Role) if rank in _ranks(role, example_rank)]
    if len(fitting) != 1:
        raise UserError(
            f"The condition {name!r} has {rank} axes and an example has {example_rank}, which does "
            f"not say where a network takes it. Give it a `role`, from {', '.join(get_args(Role))}."
        )
    return fitting[0]


def check_role(name: str, role: str, rank: int, example_rank: int) -> None:
    if role not in get_args(Role):
        raise UserError(
            f"The condition {name!r} has the unknown role {role!r}. {suggest(role, get_args(Role))}"
        )
    if role != "modulation" and rank not in (ranks := _ranks(role, example_rank)):
        raise UserError(
            f"In the role {role}, the condition {name!r} needs {ranks[0]} axes, not {rank}. "
            "Reshape it in `encode`, or give it another role."
        )


def _ranks(role: str, example_rank: int) -> tuple[int, ...]:
    return {"modulation": (0, 1), "input": (example_rank,), "context": (2,)}[role]


class Output(NamedTuple):
    """What a network returns.

    Attributes:
        prediction: Of the process's `output_shape`. The process says what it means.
        variance: From -1 to 1 between a DDPM step's least and greatest variance, if learned.
        hidden: Each transformer block's tokens, or the features of each level of a U-Net's encoder.
        auxiliary: The prediction of a second head, if there is one.
    """

    prediction: Widened
    variance: Batched | None = None
    hidden: tuple[Float[Array, "batch ..."], ...] = ()
    auxiliary: Widened | None = None


class Network(Protocol):
    """A network with its weights bound. Few-step networks also take the span of time to cross."""

    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, span: PerExample | None = None
    ) -> Output: ...


def as_mapping(labels: Labels) -> dict[str, Shaped[Array, "batch ..."]]:
    """Gives a bare array of classes its name."""
    return labels if isinstance(labels, dict) else {CLASS: labels}


def per_example(values: Shaped[Array, "..."], like: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Appends axes so that a scalar, or one value for each example, broadcasts over `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def with_guidance(
    labels: Labels,
    scale: PerExample,
    interval: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
    end: float = 1.0,
) -> dict[str, Shaped[Array, "batch ..."]]:
    """Adds three numbers for each example, from 0 to 1. Zeros are no guidance and no interval.

    They are 1 − 1/scale, and the fractions of the times up to `end` below and above the interval.
    """
    lowest, highest = (jnp.clip(jnp.broadcast_to(t, scale.shape) / end, 0, 1) for t in interval)
    numbers = jnp.stack([1 - 1 / scale, lowest, 1 - highest], axis=1)
    return as_mapping(labels) | {GUIDANCE: numbers}


def guidance_in(labels: Labels) -> Float[Array, "batch 3"] | None:
    """Returns the numbers that `with_guidance` added, if it did."""
    return labels.get(GUIDANCE) if isinstance(labels, dict) else None


def missing_in(labels: Labels) -> Bool[Array, "batch ..."] | None:
    return labels.get(MISSING) if isinstance(labels, dict) else None


def without(labels: Labels, nulls: Nulls, dropped: Mapping[str, ArrayLike]) -> Labels:
    """Puts null values in place of the named conditions: everywhere, or in the marked examples."""
    if not (isinstance(labels, dict) and isinstance(nulls, dict)):
        return without({CLASS: labels}, {CLASS: nulls}, dropped)[CLASS]  # type: ignore[dict-item]
    return labels | {
        name: jnp.where(per_example(jnp.asarray(dropped[name]), value), nulls[name], value)
        for name, value in labels.items()
        if name in dropped
    }
