"""ISA-T on 512 images of DeepMind's Tetrominoes, from arXiv 2302.04973.

It has never been trained. With --cfg.aux.data=scenes it needs no download.
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 20_000

    cfg.aux = {
        "data": "data/tetrominoes_train.tfrecords",
        "image_size": 35,
        "batch_size": 64,
        "learning_rate": 4e-4,
        "checkpoint_every": 1000,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
        hold_out=None,
        limit=512,
    )
    cfg.model = tasks.ObjectDiscovery(
        network=nn.SlotAutoencoder(
            encoder=nn.ConvEncoder(width=64, kernels=(5, 5, 5, 5), strides=(1, 1, 1, 1)),
            attention=nn.SlotAttention(num_slots=4, invariance="translation"),
            decoder=nn.BroadcastDecoder(width=256, depth=6),
        )
    )

    cfg.schedules = {
        "learning_rate": optax.warmup_cosine_decay_schedule(
            init_value=0.0,
            peak_value=aux.learning_rate,
            warmup_steps=cfg.ref.num_train_steps // 4,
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
