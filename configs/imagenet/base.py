"""What the recipes on ImageNet's latents share: the data, the checkpointer and the evaluators."""

from kauldron import konfig

with konfig.imports(lazy=True):
    from diffuse import training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.log_metrics_every = 100

    cfg.aux = {
        "data": "data/imagenet",
        "image_size": 256,
        "codec": "stabilityai/sd-vae-ft-ema",
        "batch_size": 256,
        "checkpoint_every": 10_000,
        "features": "inception",
        "eval_samples": 50_000,
        # Published figures compare with ADM's VIRTUAL_imagenet256_labeled.npz. Give its path.
        "reference": None,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data, image_size=aux.image_size, batch_size=aux.batch_size, codec=aux.codec
    )
    cfg.train_ds.resizing = "exact"  # ADM's crop, as in the papers.
    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(
            features=aux.features, num_samples=aux.eval_samples, real=aux.reference, labels="random"
        ),
    }
    return cfg
