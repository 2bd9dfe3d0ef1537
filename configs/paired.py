"""An image from its paired image. `paired.py:masks` takes the data's masks as class maps.

python kd_main.py --cfg=configs/paired.py --cfg.aux.data=FOLDER  # It has images/ and sources/.
python kd_main.py --cfg=configs/paired.py:masks                  # On generated scenes.
"""

from kauldron import konfig

from diffuse import load_config
from diffuse.config.sizes import unless_floats

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, nn, optim, tasks, training


def get_config(kind: str = "images") -> konfig.ConfigDict:
    kinds = {"images": conditions.PairedImage, "masks": conditions.ClassMap}
    if kind not in kinds:
        raise ValueError("The pairs are of images or masks.")

    cfg = load_config("base")
    cfg.num_train_steps = 2000
    cfg.aux.data, cfg.aux.image_size = "scenes", unless_floats(32, cfg)
    cfg.aux.update(batch_size=16, learning_rate=6e-3, checkpoint_every=1000, condition_dropout=0.1)
    cfg.aux.update(solver="dpmpp_2m_sde", sample_steps=16, guidance=1.0)
    aux = cfg.ref.aux
    cfg.train_ds.update(hold_out=None)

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
        conditions=(kinds[kind](dropout=aux.condition_dropout),),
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
    cfg.evals["fidelity"] = training.Fidelity(every=aux.checkpoint_every)
    return cfg
