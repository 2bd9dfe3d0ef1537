"""A KL autoencoder, whose run or export is a `train_ds.codec`. The argument states the data's kind.

python kd_main.py --cfg=configs/vae.py:volumes --cfg.aux.data=scans
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    from diffuse import nn, optim, tasks, training

# The data, the steps, the batch size, the reduction and the latent channels.
_KINDS = {
    "images": ("fashion_mnist", 3000, 16, 4, 4),
    "fields": ("random_fields", 3000, 16, 4, 4),
    "series": ("lorenz", 3000, 16, 8, 8),
    "volumes": ("phantoms", 6000, 2, 4, 4),
    "video": ("bouncing_shapes", 3000, 8, (2, 4, 4), 8),
    "points": ("two_moons", 2000, 256, 1, 2),
}


def get_config(kind: str = "images") -> konfig.ConfigDict:
    if kind not in _KINDS:
        raise ValueError(f"Give one of {', '.join(_KINDS)}.")
    cfg = training.Trainer()
    cfg.seed = 0
    data, cfg.num_train_steps, batch_size, reduction, channels = _KINDS[kind]

    cfg.aux = {
        "data": data,
        "image_size": None,
        "batch_size": batch_size,
        "learning_rate": 1e-2,
        "checkpoint_every": 1000,
        "reduction": reduction,
        "latent_channels": channels,
        "kl_weight": 1e-4,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        kind="images" if kind == "fields" else kind,
        floats=kind == "fields",
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        flip=None,
        hold_out=None,
    )
    if kind in ("series", "video"):
        cfg.aux.length = None
        cfg.train_ds.length = aux.length

    network = nn.Autoencoder(
        reduction=aux.reduction,
        latent_channels=aux.latent_channels,
        widths=(64,),
        depth=3,
        positions=kind == "fields",
    )
    cfg.model = tasks.Autoencoding(network=network, kl_weight=aux.kl_weight, power=2)
    if kind in ("images", "video"):
        cfg.aux.update(perceptual=0.1 if kind == "images" else 0.0, adversarial=0.0)
        losses = tasks.PictureLosses(perceptual=aux.perceptual, adversarial=aux.adversarial)
        cfg.model.update(power=1, losses=losses)

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.9
        )
    }
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.02, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {"reconstructions": training.Compression(every=aux.checkpoint_every)}
    return cfg
