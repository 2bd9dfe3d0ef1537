"""Small diffusers pipelines with random weights."""

import pytest

UNET = {
    "sample_size": 4,
    "block_out_channels": [8, 16],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
AUTOENCODER = {
    "block_out_channels": [4, 8],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
    "scaling_factor": 0.7,
}
DIT = {
    "sample_size": 4,
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 4,
    "out_channels": 8,
    "norm_eps": 0.1,
}


def library():
    return pytest.importorskip("diffusers", reason="needs diffusers, from the `peers` extra")


def randomised(torch, module):
    """Norms start at one and zero, which would hide a swap of two of them."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        size = 0.5 * parameter[0].numel() ** -0.5
        parameter.data = size * torch.randn(parameter.shape, generator=generator) + (
            parameter.data if parameter.ndim == 1 and parameter.data.eq(1).all() else 0
        )
    return module.eval()


def ddpm(torch, scheduler=None, **options):
    diffusers = library()
    unet = randomised(torch, diffusers.UNet2DModel(**UNET | options))
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(**scheduler or {}))


def ldm(torch):
    diffusers = library()
    middle = {"mid_block_type": None, "in_channels": 2, "out_channels": 2}
    unet = randomised(torch, diffusers.UNet2DModel(**UNET | middle))
    codes = diffusers.VQModel(**AUTOENCODER, vq_embed_dim=2, num_vq_embeddings=32)
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample_range=0.8)
    return diffusers.LDMPipeline(randomised(torch, codes), unet, scheduler)


def dit(torch):
    diffusers = library()
    transformer = randomised(torch, diffusers.DiTTransformer2DModel(**DIT))
    vae = randomised(torch, diffusers.AutoencoderKL(**AUTOENCODER))
    scheduler = diffusers.DDIMScheduler(clip_sample=False, prediction_type="v_prediction")
    return diffusers.DiTPipeline(transformer, vae, scheduler)
