"""The U-Net of google/ddpm-cifar10-32 with a table of classes, as diffusers configures it."""

CONFIG = {
    "sample_size": 32,
    "block_out_channels": [128, 256, 256, 256],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
    "num_class_embeds": 11,
}
OPERATIONS = 12_440_000_000
"""Of one image's forward pass, with direct convolutions. Winograd's need fewer."""
