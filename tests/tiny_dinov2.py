"""A small random DINOv2 with no blocks, in a `transformers` folder, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 24


def write(folder, seed=0):
    """Returns the folder's path."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 14, 14),
        "layernorm.weight": (WIDTH,),
        "layernorm.bias": (WIDTH,),
    }
    random = np.random.default_rng(seed)
    tensors = {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "dinov2", "patch_size": 14, "hidden_size": WIDTH}
    config |= {"num_hidden_layers": 0, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
