"""ISA-TS on DeepMind's CLEVR with masks, from arXiv 2302.04973. It has never been trained."""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 500_000

    cfg.aux = {
        "data": "data/clevr_with_masks_train.tfrecords",
        "image_size": 128,
        "batch_size": 64,
        "learning_rate": 4e-4,
        "checkpoint_every": 5000,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        hold_out=None,
        resizing="exact",
    )
    cfg.model = tasks.ObjectDiscovery(
        network=nn.SlotAutoencoder(
            encoder=nn.ConvEncoder(width=64, kernels=(5, 5, 5, 5), strides=(2, 2, 2, 1)),
            attention=nn.SlotAttention(num_slots=11, invariance="scale"),
            decoder=nn.BroadcastDecoder(width=64, depth=5, kernel=5, doublings=3),
        )
    )

    cfg.schedules = {
        "learning_rate": optax.warmup_cosine_decay_schedule(
            init_value=0.0,
            peak_value=aux.learning_rate,
            warmup_steps=cfg.ref.num_train_steps // 50,
            decay_steps=cfg.ref.num_train_steps,
        )
    }
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(0.05),
        optax.adam(learning_rate=cfg.ref.schedules["learning_rate"]),
    )

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {"ari": training.Segmentation(every=aux.checkpoint_every)}
    return cfg
