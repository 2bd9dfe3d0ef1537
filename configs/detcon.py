"""DetCon-B learns features of generated scenes without their labels. It takes minutes on a CPU."""

from kauldron import konfig

from diffuse.config import epochs

with konfig.imports(lazy=True):
    from diffuse import nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0

    cfg.aux = {
        "data": "scenes:one_shape",
        "image_size": 32,
        "batch_size": 32,
        "learning_rate": 0.3,
        "checkpoint_every": 1000,
        # The data's own masks if it has any, and else Felzenszwalb's segments.
        "masks": "auto",
        "epochs": None,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        masks=aux.masks,
        cache=True,
        hold_out=None,
    )
    cfg.num_train_steps = epochs.in_steps(aux.epochs, cfg.ref.train_ds, otherwise=2000)

    cfg.model = tasks.DetCon(
        network=nn.ResNet(blocks=(1, 1), width=24, bottleneck=False, small_stem=True),
        views=(tasks.View(min_area=0.4), tasks.View(min_area=0.4, blur=0.1, solarise=0.2)),
        num_masks=8,
        hidden=128,
        width=64,
        decay=0.98,
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    cfg.optimizer = optim.lars(learning_rate=cfg.ref.schedules["learning_rate"], trust=0.01)

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "probe": training.LinearProbe(every=aux.checkpoint_every),
        "knn": training.NearestNeighbours(),
    }
    return cfg
