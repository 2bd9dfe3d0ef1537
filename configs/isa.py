"""Invariant Slot Attention finds the objects in generated scenes. It takes minutes on a CPU."""

from kauldron import konfig

with konfig.imports(lazy=True):
    import optax

    from diffuse import nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 5000

    cfg.aux = {
        "data": "scenes",
        "image_size": 24,
        "batch_size": 16,
        "learning_rate": 3e-3,
        "checkpoint_every": 1000,
    }
    aux = cfg.ref.aux

    cfg.train_ds = training.Images(
        source=aux.data, image_size=aux.image_size, batch_size=aux.batch_size, hold_out=None
    )

    # Attention and the decoder both work on cells of 2×2 pixels, at a quarter of the cost.
    cfg.model = tasks.ObjectDiscovery(
        network=nn.SlotAutoencoder(
            encoder=nn.ConvEncoder(width=32, kernels=(5, 3, 3), strides=(2, 1, 1)),
            attention=nn.SlotAttention(num_slots=4, width=32, hidden=32, invariance="translation"),
            decoder=nn.BroadcastDecoder(width=64, depth=3, patch=2, position_gain=4.0),
        )
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, warm_up=0.05, cool_down=0.5
        )
    }
    cfg.optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optim.muon(learning_rate=cfg.ref.schedules["learning_rate"]),
    )

    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {"ari": training.Segmentation(every=aux.checkpoint_every)}
    return cfg
