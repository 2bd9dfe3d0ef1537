"""RAE's ViT-XL decoder for DINOv2-B with registers, on ImageNet at 256 pixels.

From arXiv 2510.11690. It trains with the L1 loss alone, where the paper adds LPIPS and a GAN loss,
so its images will be blurrier than the paper's. It has never been trained.
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, optim, tasks, training
    from diffuse.pretrained import dinov2

EPOCH = 1_281_167 // 512


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 16 * EPOCH

    cfg.aux = {
        "data": "data/imagenet",
        "image_size": 256,
        "batch_size": 512,
        "learning_rate": 2e-4,
        "checkpoint_every": 5000,
        "encoder": "dinov2-with-registers-base@224",
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        features=dinov2.PatchTokens(spec=aux.encoder, affine=False),
        flip=True,
        hold_out=32,
    )
    cfg.model = tasks.Reconstruction(network=nn.ViTDecoder(), noise=0.8)

    cfg.schedules = {
        "learning_rate": optax.warmup_cosine_decay_schedule(
            init_value=0.0,
            peak_value=aux.learning_rate,
            end_value=aux.learning_rate / 10,
            warmup_steps=cfg.ref.num_train_steps // 16,
            decay_steps=cfg.ref.num_train_steps,
        )
    }
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {"ema": optim.EMA(decay=0.9978)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {"reconstructions": training.Reconstructions(every=aux.checkpoint_every)}
    return cfg
