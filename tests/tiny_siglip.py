"""A small random SigLIP in a `transformers` folder, written without PyTorch."""

import json

import numpy as np
import tiny_t5
from safetensors.numpy import save_file

WIDTH, LENGTH = 12, 8
# As in the so400m models, the patches do not fill the image.
SIZE, PATCH = 14, 4


def write(folder, seed=0):
    """It has `tiny_t5`'s tokenizer. Returns the folder's path."""
    tiny_t5.write(folder)
    words = json.loads((folder / "config.json").read_text())["vocab_size"]
    tower = {"hidden_size": WIDTH, "intermediate_size": 16}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 3}
    config = {
        "model_type": "siglip",
        "text_config": tower | {"vocab_size": words, "max_position_embeddings": LENGTH},
        "vision_config": tower | {"image_size": SIZE, "patch_size": PATCH},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "SiglipTokenizer"}')
    (folder / "preprocessor_config.json").write_text('{"resample": 3}')

    square, vector = (WIDTH, WIDTH), (WIDTH,)
    feed_forward = {"mlp.fc1": (16, WIDTH), "mlp.fc2": (WIDTH, 16)}
    block = {f"self_attn.{name}_proj": square for name in ("q", "k", "v", "out")}
    block |= feed_forward | {"layer_norm1": vector, "layer_norm2": vector}
    head = feed_forward | {"layernorm": vector, "attention.out_proj": square}
    layers = {
        **{
            f"{t}_model.encoder.layers.0.{k}": v
            for t in ("text", "vision")
            for k, v in block.items()
        },
        **{f"vision_model.head.{name}": shape for name, shape in head.items()},
        "vision_model.embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH),
        "vision_model.post_layernorm": vector,
        "text_model.final_layer_norm": vector,
        "text_model.head": square,
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        "text_model.embeddings.token_embedding.weight": (words, WIDTH),
        "text_model.embeddings.position_embedding.weight": (LENGTH, WIDTH),
        "vision_model.embeddings.position_embedding.weight": ((SIZE // PATCH) ** 2, WIDTH),
        "vision_model.head.probe": (1, 1, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
    }
    random = np.random.default_rng(seed)
    tensors = {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def similarities(network, images, captions):
    """Returns the cosine of every image with every caption."""
    return network.embed_images(images) @ network.embed_tokens(network.tokenize(captions).ids).T
