"""Points: the rows of a table, or of an (N, D) array.

python kd_main.py --cfg=configs/points.py --cfg.aux.data=table.csv --cfg.train_ds.columns=a,b,c
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.arguments import network_and_conditions

with konfig.imports(lazy=True):
    from diffuse import diffusion, nn, optim, tasks, training


def get_config(argument: str = "") -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 3000
    cfg.aux.update(data="two_moons", image_size=None, features="pixels")
    cfg.aux.update(batch_size=256, learning_rate=0.01, checkpoint_every=3000, condition_dropout=0.1)
    cfg.aux.update(solver="heun", sample_steps=16, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(kind="points", hold_out=None)

    networks = {"mlp": nn.MLP(width=64, depth=3, frequencies=32)}
    cfg.model = tasks.Generation(
        **network_and_conditions(argument, networks, aux.condition_dropout),
        process=diffusion.Process(
            path=diffusion.LinearPath(),
            parameterization=diffusion.Velocity(),
            clock=diffusion.LinearClock(scale=30.0),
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
    decay = training.weight_decay_for(cfg.ref.train_ds, total=1500.0, within=(0.1, 10.0))
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=decay, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    cfg.aux.eval_samples = cfg.evals["fid"].num_real = 5000
    cfg.evals["samples"].num_samples = 1000
    return cfg
