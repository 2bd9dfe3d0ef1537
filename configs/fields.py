"""Float arrays of any range and channel count, on the data's vectors if it has them.

python kd_main.py --cfg=configs/fields.py --cfg.aux.data=simulations.npz
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 4000
    cfg.aux.update(data="random_fields", image_size=None, features="pixels")
    cfg.aux.update(batch_size=16, learning_rate=6e-3, checkpoint_every=2000, condition_dropout=0.1)
    # In so few steps a stochastic solver loses variance, which a spectrum shows.
    cfg.aux.update(solver="heun", sample_steps=16, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(floats=True, hold_out=None)

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=4,
            width=96,
            depth=3,
            heads=3,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
        ),
        conditions=(conditions.Vector(optional=True, dropout=aux.condition_dropout),),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=1000.0),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.4), label_dropout=0.1
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=0.7),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.9
        )
    }
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.1, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    cfg.evals["spectra"] = training.Spectra(every=aux.checkpoint_every)
    return cfg
