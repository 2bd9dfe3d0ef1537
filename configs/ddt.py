"""A small DiT with a head, whose condition is the trunk's tokens.

By default it is a plain DiT with RAE's kind of head: a narrow trunk and one wide block.
`ddt.py:paper` is the network of the DDT paper (arXiv 2504.05741).
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks

NETWORKS = {
    "wide_head": {"width": 64, "heads": 2, "head_width": 128, "head_heads": 4},
    "paper": {
        **{"width": 96, "heads": 3, "head_width": 96, "head_heads": 3},
        **{"rms_norm": True, "swiglu": True, "rope": True, "qk_norm": True},
        "head_projection": False,
        "time_period": 10.0,
        "position_table": False,
        "rope_span": 16.0,
        "inner_bias": False,
        "final_layer_norm": True,
    },
}


def get_config(network: str = "wide_head") -> konfig.ConfigDict:
    if network not in NETWORKS:
        raise ValueError(f"Give a network from {list(NETWORKS)}.")
    cfg = load_config("base")
    cfg.num_train_steps = 1200
    cfg.aux.update(learning_rate=6e-3, solver="euler", sample_steps=16, guidance=3.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(patch=4, depth=3, head_depth=1, **NETWORKS[network]),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(),
        ),
        objective=diffusion.Denoising(times=diffusion.LogitNormalTimes(), label_dropout=0.1),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
