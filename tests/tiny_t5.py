"""A small random T5 in a `transformers` folder, written without PyTorch."""

import json
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file

WIDTH = 12
WORDS = "a the in red green blue circle square top left right photo of".split()  # noqa: SIM905


def write(folder, seed=0, feed_forward="gated-gelu"):
    """It knows `WORDS` as one token each, and spells other ASCII out. Returns the folder's path."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.printable[:94], *(f"▁{w}" for w in WORDS)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 2))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {"model_type": "t5", "d_model": WIDTH, "d_kv": 4, "d_ff": 16, "num_heads": 2}
    config |= {"num_layers": 2, "vocab_size": len(pieces), "feed_forward_proj": feed_forward}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"shared": (len(pieces), WIDTH), "encoder.final_layer_norm": (WIDTH,)}
    shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"] = (32, 2)
    for block in range(2):
        layer = {f"0.SelfAttention.{name}": (8, WIDTH) for name in "qkv"}
        layer |= {"0.SelfAttention.o": (WIDTH, 8), "1.DenseReluDense.wo": (WIDTH, 16)}
        layer |= {"0.layer_norm": (WIDTH,), "1.layer_norm": (WIDTH,)}
        for name in ("wi_0", "wi_1") if feed_forward.startswith("gated") else ("wi",):
            layer[f"1.DenseReluDense.{name}"] = (16, WIDTH)
        shapes |= {f"encoder.block.{block}.layer.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": random.normal(0, 0.5, s).astype("f4") for name, s in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
