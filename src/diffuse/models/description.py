"""`model.json`: all that sampling needs besides the weights."""

import dataclasses
import os
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath

from diffuse import files
from diffuse.diffusion.codecs import Codec, Pixels, Shape
from diffuse.diffusion.network import Network, Output
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError
from diffuse.models import blocks

FILENAME = "model.json"
FORMAT_VERSION = 1
BUNDLED_CODEC = "codec"
"""The subfolder in which an export carries its autoencoder."""
_TASK = "generation"


@dataclasses.dataclass(frozen=True)
class Description:
    """A generative model without its weights.

    Attributes:
        image_shape: Of the pixels. The codec gives the shape that the network sees.
        class_names: Empty if the model is unconditional.
        sampler: The defaults for sampling.
    """

    network: nn.Module
    process: Process
    image_shape: Shape
    class_names: tuple[str, ...] = ()
    codec: Codec = Pixels()
    sampler: Sampler = Sampler()

    @property
    def shape(self) -> Shape:
        """The shape of one example in the model's space."""
        return self.codec.latent_shape(self.image_shape)

    @property
    def channels(self) -> int:
        return self.image_shape[-1]

    def init_params(self, key: jax.Array) -> Any:
        """Returns new weights. Under `jax.eval_shape` it gives their shapes at no cost."""
        inputs = jnp.zeros((1, *self.shape)), jnp.zeros(1), jnp.zeros(1, jnp.int32)
        return self.network.init(key, *inputs)["params"]

    def bind(self, params: Any, dropout_key: jax.Array | None = None) -> Network:
        """Returns the network with these weights; in training mode if given a key."""

        def network(
            x: jax.Array, time: jax.Array, labels: jax.Array, span: jax.Array | None = None
        ) -> Output:
            if span is not None and not getattr(self.network, "few_step", False):
                raise UserError(
                    "MeanFlow and the flow_map solver ask for the average velocity over a step, "
                    "and this network knows only single times. Choose another solver or "
                    "objective, or train a DiT with few_step=True."
                )
            inputs = (x, time, labels) if span is None else (x, time, labels, span)
            rngs = None if dropout_key is None else {"dropout": dropout_key}
            output: Any = self.network.apply(
                {"params": params}, *inputs, train=bool(rngs), rngs=rngs
            )
            return output

        return network

    def to_json(self) -> dict[str, Any]:
        fields = {f.name: blocks.describe(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return {"format_version": FORMAT_VERSION, "task": _TASK, **fields}

    @classmethod
    def read(cls, folder: epath.Path, *, allow_imports: bool = False) -> Self:
        record = read_record(folder, _TASK)
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in record]:
            raise UserError(f"{folder / FILENAME} lacks {missing[0]!r}. Repair or restore it.")
        fields = {n: blocks.build(record[n], allow_imports=allow_imports) for n in names}
        if getattr(fields["codec"], "source", None) == f"./{BUNDLED_CODEC}":
            source = os.fspath(folder / BUNDLED_CODEC)
            fields["codec"] = dataclasses.replace(fields["codec"], source=source)
        return cls(**fields)


def read_record(folder: epath.Path, task: str) -> dict[str, Any]:
    """Reads the `model.json` of a folder, which must describe a model for `task`."""
    path = folder / FILENAME
    if not path.exists():
        raise UserError(
            f"{folder} has no {FILENAME}. Give a run folder, or a folder made by "
            "`diffuse export` or `diffuse import`."
        )
    record = files.read_json(path)
    files.check_format_version(record, FORMAT_VERSION, path)
    if record.get("task") != task:
        raise UserError(f"{folder} holds a model for {record.get('task')}, not for {task}.")
    return record
