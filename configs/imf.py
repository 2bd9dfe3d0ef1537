"""Improved MeanFlow, small: one network evaluation (1 NFE) a sample, at any guidance from 1 to 4.

It works on pixels, so it predicts the image, as the same authors' pixel MeanFlow does.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 600
    cfg.aux.update(learning_rate=6e-3, solver="flow_map", sample_steps=1, guidance=2.0)
    aux = cfg.ref.aux

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=4,
            width=96,
            depth=4,
            heads=3,
            few_step=True,
            guidance_input=True,
            auxiliary_depth=1,
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Data(),
            clock=diffusion.LinearClock(),
            velocity_floor=0.05,
        ),
        objective=diffusion.ImprovedMeanFlow(
            times=diffusion.LogitNormalTimes(mean=0.4, deviation=1.2),
            label_dropout=0.1,
            instant_share=0.5,
            largest_guidance=4.0,
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )
    cfg.model.network.auxiliary_after = (3 * cfg.ref.model.network.depth + 3) // 4

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.6
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
