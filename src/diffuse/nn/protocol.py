"""The interface of a diffusion network, and the traits that training and sampling read."""

import dataclasses
import inspect
from typing import Protocol

import flax.linen as nn

from diffuse.diffusion.network import Batched, Labels, Output, PerExample
from diffuse.errors import UserError

_GUIDE = "docs/extending.md has an example."


@dataclasses.dataclass(frozen=True)
class Traits:
    """What optimisers, fine-tuning, adapters and samplers need to know of a network.

    Attributes:
        outer_layers: Names, at any depth, of the layers that are tables, read a raw input or a
            condition, or give the output. Muon leaves them to Adam.
        class_table: The path of the weight that has a row for each class, then perhaps one for
            the null class. Fine-tuning matches its rows to classes by name.
        class_gain: The factor that the network puts on those rows.
        few_step: Whether it takes `span`.
        unrolled: The same network with no loop, if it has one. The compiler counts the FLOPs of a
            loop's body only once.
        takes_conditions: Whether its `labels` may be a dict, which `Conditioning` routes.
        conditioning: The path of that module. A vector that is added later starts at zero there.
        plain_kernels: Whether each weight named `kernel` is applied as stored, by a layer that has
            a field `features` and perhaps a `bias`, as `nn.Dense` and an ungrouped `nn.Conv` do.
            Adapters then run beside those layers, which saves computing the kernels' gradients.
        takes_guidance: Whether it learns its guidance, which `guidance_in` finds in its `labels`.
        auxiliary_head: Whether it returns an `auxiliary` prediction, for internal guidance.
        takes_augmentation: Whether it reads what `Augmented` puts in its `labels`.
    """

    outer_layers: frozenset[str] = frozenset(
        {"label", "time", "span", "modulation", "patches", "head_patches", "final"}
    )
    class_table: tuple[str, ...] = ("label", "embedding")
    class_gain: float = 1.0
    few_step: bool = False
    unrolled: nn.Module | None = None
    takes_conditions: bool = False
    conditioning: tuple[str, ...] = ("conditions",)
    plain_kernels: bool = False
    takes_guidance: bool = False
    auxiliary_head: bool = False
    takes_augmentation: bool = False


class DiffusionNetwork(Protocol):
    """A Flax module that denoises a batch. It need not inherit from this.

    ```python
    class Tiny(nn.Module):
        num_classes: int = 0
        null_class: bool = False

        @nn.compact
        def __call__(self, x, time, labels, *, train=False):
            h = nn.Conv(32, (3, 3), name="stem")(x) + nn.Dense(32)(time[:, None, None, None])
            if self.num_classes:
                table = nn.Embed(self.num_classes + self.null_class, 32, name="classes")
                h += table(labels)[:, None, None]
            return Output(nn.Conv(x.shape[-1], (3, 3), name="out")(nn.silu(h)))

        def traits(self):
            return Traits(frozenset({"stem", "classes", "out"}), ("classes", "embedding"))
    ```

    Attributes:
        num_classes: The trainer sets it from the data. At 0, the labels mean nothing.
        null_class: The trainer sets it from the objective. The label `num_classes` then means none.
    """

    num_classes: int
    null_class: bool

    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, *, train: bool = False
    ) -> Output:
        """Takes noisy examples with channels last, and a timestep and labels for each.

        With `train` it may use the `dropout` RNG stream. A few-step network also takes `span`,
        the time to cross, after the labels.
        """

    def traits(self) -> Traits:
        """Optional. Without it, the network has the default traits."""


def traits_of(network: nn.Module) -> Traits:
    """Returns a network's traits, or the defaults if it states none."""
    if hasattr(network, "traits"):
        return network.traits()
    return Traits(few_step=getattr(network, "few_step", False))


def for_vocabulary(network: nn.Module, size: int) -> nn.Module:
    """Returns the network for data of that many symbols, or with 0 for continuous data."""
    if size and not hasattr(network, "vocabulary_size"):
        raise UserError(
            f"The network {type(network).__name__} takes no tokens. Use a DiT, or give it the "
            "field `vocabulary_size`, and return that many logits for each token."
        )
    return network.clone(vocabulary_size=size) if size else network


def check_network(network: object) -> None:
    """Raises `UserError` if the network lacks a part of `DiffusionNetwork`."""
    name = type(network).__name__
    if not isinstance(network, nn.Module):
        raise UserError(f"model.network must be a flax.linen.Module, not {name}. {_GUIDE}")
    fields = {field.name for field in dataclasses.fields(network)}
    needed = {"num_classes": "num_classes: int = 0", "null_class": "null_class: bool = False"}
    lacks = [f"the field `{line}`" for field, line in needed.items() if field not in fields]
    try:
        inspect.signature(network).bind("x", "time", "labels", train=False)
    except TypeError:
        lacks.append("the method `__call__(self, x, time, labels, *, train=False)`")
    if lacks:
        raise UserError(f"The network {name} needs {' and '.join(lacks)}. {_GUIDE}")
