"""What the small generative configs share: the data, the checkpointer and the evaluators.

It has no model. Each method's config loads it, and states its whole model and optimiser.
"""

from kauldron import konfig

from diffuse.config.sizes import unless_floats

with konfig.imports(lazy=True):
    from diffuse import training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0

    # The usual knobs, as in --cfg.aux.data=~/photos. Channels and classes come from the data.
    cfg.aux = {
        "data": "fashion_mnist",
        "image_size": None,
        "batch_size": 32,
        "checkpoint_every": 300,
        "features": "dinov2-small@56",
        "eval_samples": 1000,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data, image_size=aux.image_size, batch_size=aux.batch_size
    )
    cfg.aux.image_size = unless_floats(28, cfg)
    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "samples": training.Samples(every=aux.checkpoint_every),
        "fid": training.Scores(features=aux.features, num_samples=aux.eval_samples, num_real=2000),
        "memorisation": training.Memorisation(),
    }
    return cfg
