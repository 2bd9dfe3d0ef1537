"""Tokens, by masked diffusion: (N, L) whole numbers, the lines of a text, or windows of it.

    python kd_main.py --cfg=configs/tokens.py --cfg.aux.data=names.txt
    python kd_main.py --cfg=configs/tokens.py:prose --cfg.aux.data=plays.txt

`prose` has a larger network, and windows of 64 tokens.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, kinds, nn, optim, tasks, training


def get_config(recipe: str = "") -> konfig.ConfigDict:
    if recipe not in ("", "prose"):
        raise ValueError("Give `prose`, or nothing.")
    cfg = load_config("base")
    cfg.num_train_steps = 3000
    cfg.aux.update(data="sums", image_size=None, length=None, tokenizer=None, features="values")
    cfg.aux.condition_dropout = 0.1
    cfg.aux.update(batch_size=128, learning_rate=0.012, checkpoint_every=1000)
    cfg.aux.update(solver="unmask_redraw", sample_steps=64, guidance=1.0, eval_samples=256)
    aux = cfg.ref.aux
    cfg.train_ds.update(
        kind=kinds.Tokens(tokenizer=aux.tokenizer), length=aux.length, hold_out=None
    )

    cfg.model = tasks.Generation(
        network=nn.DiT(
            patch=1,
            width=64,
            depth=3,
            heads=4,
            mlp_ratio=3.0,
            rms_norm=True,
            swiglu=True,
            rope=True,
            qk_norm=True,
            class_std=0.5,
        ),
        conditions=(conditions.Vector(optional=True, dropout=aux.condition_dropout),),
        process=diffusion.Masking(schedule="linear"),
        objective=diffusion.MaskedCrossEntropy(label_dropout=0.1),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.5
        )
    }
    cfg.optimizer = optim.muon(
        learning_rate=cfg.ref.schedules["learning_rate"], weight_decay=0.1, turbo=True
    )
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    cfg.evals["samples"].num_samples = 16
    cfg.evals["bound"] = training.HeldOutBound(every=aux.checkpoint_every)
    del cfg.evals["memorisation"]  # It measures distances, and tokens have none.
    if recipe:
        cfg.num_train_steps = 4000
        cfg.aux.update(length=64, batch_size=32, learning_rate=0.008)
        cfg.model.network.update(width=96, depth=4, position_table=False)
    return cfg
