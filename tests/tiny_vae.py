"""Writes a tiny Stable Diffusion autoencoder with random weights, without PyTorch."""

import json
import pathlib

import numpy as np
import safetensors.numpy


def write_tiny_vae(
    folder, widths=(8, 16), latent_channels=4, channels=3, seed=0, attends=False, **config
):
    """Fills `folder` in the diffusers layout. Each width after the first halves the sides.

    With `attends`, the level next to the latents has attention, as VA-VAE's does.
    """
    rng, tensors = np.random.default_rng(seed), {}

    def layer(name, *shape):
        fan_in = np.prod(shape[1:])
        weight = rng.normal(0, fan_in**-0.5, shape) if shape[1:] else rng.normal(1, 0.2, shape)
        tensors[f"{name}.weight"] = weight.astype(np.float32)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)

    def residual(name, before, after):
        layer(f"{name}.norm1", before)
        layer(f"{name}.conv1", after, before, 3, 3)
        layer(f"{name}.norm2", after)
        layer(f"{name}.conv2", after, after, 3, 3)
        if before != after:
            layer(f"{name}.conv_shortcut", after, before, 1, 1)

    def attention(name, width):
        layer(f"{name}.group_norm", width)
        for part in ("q", "k", "v", "out.0"):
            layer(f"{name}.to_{part}", width, width)

    for half, way, sizes, blocks, inputs, outputs in (
        ("encoder", "down", widths, 1, channels, 2 * latent_channels),
        ("decoder", "up", widths[::-1], 2, latent_channels, channels),
    ):
        layer(f"{half}.conv_in", sizes[0], inputs, 3, 3)
        before = sizes[0]
        for level, size in enumerate(sizes):
            for index in range(blocks):
                residual(f"{half}.{way}_blocks.{level}.resnets.{index}", before, size)
                if attends and level == (len(sizes) - 1 if way == "down" else 0):
                    attention(f"{half}.{way}_blocks.{level}.attentions.{index}", size)
                before = size
            if level < len(sizes) - 1:
                layer(f"{half}.{way}_blocks.{level}.{way}samplers.0.conv", size, size, 3, 3)
        for index in range(2):
            residual(f"{half}.mid_block.resnets.{index}", widths[-1], widths[-1])
        attention(f"{half}.mid_block.attentions.0", widths[-1])
        layer(f"{half}.conv_norm_out", sizes[-1])
        layer(f"{half}.conv_out", outputs, sizes[-1], 3, 3)
    layer("quant_conv", 2 * latent_channels, 2 * latent_channels, 1, 1)
    layer("post_quant_conv", latent_channels, latent_channels, 1, 1)

    folder = pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    kinds = [""] * (len(widths) - 1) + ["Attn" * attends]
    config = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": widths,
        "down_block_types": [f"{kind}DownEncoderBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpDecoderBlock2D" for kind in kinds[::-1]],
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "in_channels": channels,
        "out_channels": channels,
        "latent_channels": latent_channels,
        "scaling_factor": 0.5,
        **config,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
