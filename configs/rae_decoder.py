"""A small decoder from frozen DINOv2 tokens to pixels. Train it before configs/rae.py.

`rae_decoder.py:perceptual` adds the perceptual loss, and offers the adversarial one.
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, optim, tasks, training
    from diffuse.pretrained import dinov2


def get_config(argument: str = "") -> konfig.ConfigDict:
    if argument not in ("", "perceptual"):
        raise ValueError("Give perceptual, or nothing.")
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 1500

    cfg.aux = {
        "data": "fashion_mnist",
        "image_size": 28,
        "batch_size": 64,
        "learning_rate": 3e-3,
        "checkpoint_every": 500,
        # A token for every 14 pixels: 2×2 here. Their number must divide the image size.
        "encoder": "dinov2-small@28",
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        features=dinov2.PatchTokens(spec=aux.encoder, affine=False),
        cache=True,
        hold_out=32,
    )
    cfg.model = tasks.Reconstruction(
        network=nn.ViTDecoder(width=128, depth=2, heads=4, mlp_ratio=4.0), noise=0.8
    )
    if argument:
        cfg.aux.update(perceptual=0.1, adversarial=0.0)
        cfg.model.losses = tasks.PictureLosses(
            perceptual=aux.perceptual, adversarial=aux.adversarial
        )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"], b2=0.95)
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {"reconstructions": training.Reconstructions(every=aux.checkpoint_every)}
    return cfg
