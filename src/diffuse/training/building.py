"""From a config to a trainer, and a few lines that say what it will do."""

import collections

import jax
from kauldron import konfig

from diffuse.config.resolving import resolve
from diffuse.errors import UserError
from diffuse.tasks.protocol import network_of
from diffuse.training.trainer import Trainer
from diffuse.utils import files


def build(cfg: konfig.ConfigDict) -> Trainer:
    trainer = resolve(cfg)
    if not isinstance(trainer, Trainer):
        raise UserError(
            f"The config builds a {type(trainer).__module__}.{type(trainer).__name__}. Start it "
            "from diffuse's subclass of Kauldron's trainer: `cfg = training.Trainer()`."
        )
    return trainer


def summary(trainer: Trainer) -> str:
    params, frozen = (
        sum(leaf.size for leaf in jax.tree.leaves(tree))
        for tree in (trainer.state_shapes.params, trainer.trainstep.frozen_shapes)
    )
    network = type(network_of(trainer.model)).__name__
    data = trainer.train_ds
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    start = f", resuming at step {trainer.saved_step}" if trainer.saved_step else ""
    return "\n".join(
        [
            f"Model     {network}, {params:,} parameters"
            + f", and {frozen:,} frozen" * bool(frozen),
            f"Training  {len(data.dataset):,} images, "
            f"{trainer.num_train_steps:,} steps at batch {data.batch_size}{start}",
            f"Devices   {', '.join(f'{count} × {kind}' for kind, count in kinds.items())}"
            + ", with bfloat16 products" * bool(trainer.bfloat16_products),
            f"Folder    {files.shortened(trainer.workdir)}",
        ]
    )
