"""Random checkpoints in the layout of the official DiT and SiT code, made without PyTorch."""

import numpy as np
import safetensors.numpy

from diffuse.cli.main import main
from diffuse.nn.embeddings import position_table


def official_tensors(width=16, depth=1, patch=2, side=4, channels=3, labels=4, outputs=2, seed=0):
    rng, tensors = np.random.default_rng(seed), {}
    layers = {
        "x_embedder.proj": (width, channels, patch, patch),
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "final_layer.linear": (patch**2 * channels * outputs, width),
    }
    for index in range(depth):
        layers |= {
            f"blocks.{index}.attn.qkv": (3 * width, width),
            f"blocks.{index}.attn.proj": (width, width),
            f"blocks.{index}.mlp.fc1": (4 * width, width),
            f"blocks.{index}.mlp.fc2": (width, 4 * width),
            f"blocks.{index}.adaLN_modulation.1": (6 * width, width),
        }
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    tensors["y_embedder.embedding_table.weight"] = rng.normal(size=(labels, width))
    tensors["pos_embed"] = position_table(side // patch, side // patch, width).reshape(1, -1, width)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def import_micro_model(folder, *flags, **sizes):
    """Makes a model of three classes with `diffuse import`, and returns its folder."""
    file = folder.with_suffix(".safetensors")
    safetensors.numpy.save_file(official_tensors(**sizes), file)
    assert main(["import", str(file), str(folder), "--format=sit", "--num_heads=2", *flags]) == 0
    return folder
