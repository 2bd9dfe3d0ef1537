"""ISA-TS on DeepMind's CLEVR with masks, from arXiv 2302.04973. It has never been trained."""

from typing import Any

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import nn


def get_config() -> Any:
    cfg = load_config("multi_object/tetrominoes")
    cfg.num_train_steps = 500_000
    cfg.aux.data = "data/clevr_with_masks_train.tfrecords"
    cfg.aux.image_size = 128
    cfg.aux.checkpoint_every = 5000
    cfg.train_ds.limit = None
    cfg.model.network = nn.SlotAutoencoder(
        encoder=nn.ConvEncoder(width=64, kernels=(5, 5, 5, 5), strides=(2, 2, 2, 1)),
        attention=nn.SlotAttention(num_slots=11, invariance="scale"),
        decoder=nn.BroadcastDecoder(width=64, depth=5, kernel=5, doublings=3),
    )
    cfg.schedules["learning_rate"].warmup_steps = cfg.ref.num_train_steps // 50
    return cfg
