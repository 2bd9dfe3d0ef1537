"""DetCon-B with a ResNet-50 on ImageNet, from arXiv 2103.10957. It has never been trained.

Its views are cut from each image's central square, where the paper's come from the whole image.
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, optim, tasks, training

IMAGES = 1_281_167


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0

    cfg.aux = {
        "data": "data/imagenet",
        "image_size": 256,
        "batch_size": 4096,
        "learning_rate": 0.2,  # For each 256 images of the batch.
        "checkpoint_every": 1000,
        "masks": "felzenszwalb:1000:1000",
        "epochs": 100,
    }
    aux = cfg.ref.aux
    cfg.num_train_steps = aux.epochs * IMAGES // aux.batch_size
    steps = cfg.ref.num_train_steps

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        masks=aux.masks,
        cache=True,
        resizing="exact",
        hold_out=None,
    )
    cfg.model = tasks.DetCon(network=nn.ResNet(), view_size=aux.image_size * 7 // 8)

    cfg.schedules = {
        "learning_rate": optax.warmup_cosine_decay_schedule(
            init_value=0.0,
            peak_value=aux.learning_rate * aux.batch_size / 256,
            warmup_steps=steps // 100,
            decay_steps=steps,
        )
    }
    cfg.optimizer = optim.lars(learning_rate=cfg.ref.schedules["learning_rate"])

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "probe": training.LinearProbe(num_train=100_000, num_test=50_000),
        "knn": training.NearestNeighbours(num_train=100_000, num_test=50_000),
    }
    return cfg
