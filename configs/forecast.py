"""Ensemble forecasts: the next frame of a recording on a grid, from the frames before it.

python kd_main.py --cfg=configs/forecast.py --cfg.aux.data=era5.nc
"""

from kauldron import konfig

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config() -> konfig.ConfigDict:
    cfg = training.Trainer()
    cfg.seed = 0
    cfg.num_train_steps = 4500
    cfg.aux = {
        "data": "kuramoto_sivashinsky",
        "history": 3,
        "static": None,
        "periodic": None,
        "grid_axes": None,
        "image_size": None,
        "batch_size": 8,
        "learning_rate": 6e-3,
        "checkpoint_every": 1500,
        "eval_samples": 16,
        "solver": "heun",
        "sample_steps": 8,
        "guidance": 1.0,
        "inflation": None,
    }
    aux = cfg.ref.aux
    cfg.train_ds = training.Transitions(
        source=aux.data,
        history=aux.history,
        static=aux.static,
        periodic=aux.periodic,
        grid_axes=aux.grid_axes,
        image_size=aux.image_size,
        batch_size=aux.batch_size,
    )

    cfg.model = tasks.Forecasting(
        network=nn.ConvNet(width=32, dilations=(1, 4, 2, 1), dropout=0.1),
        conditions=(
            conditions.History(inflation=aux.inflation),
            conditions.Calendar(),
            conditions.StaticFields(),
        ),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(),
        ),
        objective=diffusion.Denoising(
            times=diffusion.LogitNormalTimes(deviation=1.5), label_dropout=0.0
        ),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            grid=diffusion.UniformGrid(shift=0.5),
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
    cfg.checkpointer = training.Checkpointer(save_interval_steps=aux.checkpoint_every)
    cfg.evals = {
        "forecasts": training.Forecasts(every=aux.checkpoint_every, num_examples=aux.eval_samples)
    }
    return cfg
