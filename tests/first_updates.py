"""The fresh state and the first updates of each shipped config, made small."""

import dataclasses

import jax
import numpy as np
from kauldron import kd

import diffuse
from diffuse.config.config_files import shipped_names
from diffuse.config.resolving import resolve

CONFIGS = [name for name in shipped_names("configs") if not name.endswith("base")] + ["edm:unet"]
UPDATES = 3
_NETWORKS = {
    "DiT": {"width": 32, "heads": 2, "depth": 1},
    "UNet": {"width": 8, "multipliers": (1, 1), "blocks_per_level": 1, "attention_levels": (1,)},
    "ConvNet": {"width": 8, "dilations": (1, 2)},
    "MLP": {"width": 16, "depth": 1},
    "ResNet": {"width": 8, "blocks": (1,)},
    "Autoencoder": {"widths": (8,), "depth": 1},
    "ViTDecoder": {"width": 32, "heads": 2, "depth": 1},
    "SlotAutoencoder": {"attention.iterations": 1, "encoder.width": 8, "decoder.width": 8},
}
_WHERE_SET = {"auxiliary_after": 1, "auxiliary_depth": 1, "prefix_from": 0, "text_depth": 1}
_WHERE_SET |= {"head_depth": 1, "head_width": 32, "head_heads": 2}
_DATA = dict.fromkeys(("paired", "detcon", "isa"), "scenes") | {"fields": "random_fields"}
_DATA |= {"text": "captioned_shapes", "cc12m/minit2i": "captioned_shapes"}
_OWN_DATA = "points", "series", "volumes", "video", "tokens"


def small_trainer(name, released, dtype=None):
    """`released` is the unpacked fixture that holds a base model."""
    cfg = diffuse.load_config(name)
    kind = cfg.model.network["__qualname__"].rpartition(":")[2]
    network = _NETWORKS.get(kind, {}) | {
        k: v for k, v in _WHERE_SET.items() if k in cfg.model.network
    }
    overrides = {f"model.network.{field}": value for field, value in network.items()}
    overrides |= {"bfloat16_products": False, "evals": {}}
    overrides |= {} if kind == "SlotAutoencoder" else {"model.network.dtype": dtype}
    if "base" in cfg.aux:
        overrides |= {"aux.base": released / "dit.export", "aux.data": released / "images.npz"}
    elif name == "forecast":
        overrides["aux.data"] = "kuramoto_sivashinsky:count=4,frames=16"
    elif name in _OWN_DATA:
        overrides |= {"aux.data": f"{cfg.aux.data}:count=64", "train_ds.hold_out": 0}
    else:
        overrides |= {"aux.data": _DATA.get(name, "synthetic:32x32x3:4"), "aux.image_size": 32}
        overrides |= {"train_ds.hold_out": 0, "train_ds.limit": 64}
    if "encoder" in cfg.aux:
        overrides["aux.encoder"] = "dinov2-small@28"
    if "block" in cfg.model.get("objective", ()):
        overrides |= {"model.objective.block": 1, "model.objective.projector_width": 32}
    # A smoke test puts stand-ins where networks would be downloaded.
    trainer = resolve(diffuse.load_config(name, overrides)).smoke_test(str(released / "unused"))
    return trainer.replace(train_ds=dataclasses.replace(trainer.train_ds, batch_size=8))


def measure(trainer):
    """Returns the fresh state, each update's loss, and the weights after the last."""
    state, losses = trainer.init_state(), []
    fresh, batches = _by_name(state), trainer.train_ds.batches(0)
    for _ in range(UPDATES):
        batch = kd.sharding.device_put(next(batches), trainer.sharding.batch)
        state, aux = trainer.trainstep.step(state, batch)
        losses.append(float(aux.loss_states["loss"].compute()))
    batches.close()
    return fresh, losses, _by_name(state)


def on_the_cpu(name, released):
    """For a process that has not started JAX."""
    jax.config.update("jax_platforms", "cpu")
    return measure(small_trainer(name, released, "float32"))


def _by_name(state):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(value)
        for path, value in jax.tree.leaves_with_path(state)
    }
