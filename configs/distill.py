"""Distils a run, an export or an import into a model that samples in one to four steps.

    python kd_main.py --cfg=configs/distill.py --cfg.aux.base=runs/dit --cfg.aux.sample_steps=1

`aux.data` is data like the base's: by default a run's own, read as the run read it. The student
learns the base's guidance, or `aux.teacher_guidance`, and needs none itself.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import diffusion, optim, tasks, training

AS_THE_TEACHERS = (
    *("source", "fingerprint", "flip", "transform", "on_error", "hold_out", "limit", "picking"),
    *("masks", "source_column", "vector_columns", "caption_column", "caption_template"),
    *("label_column", "split", "white", "all_images", "turn_masks"),
    *("length", "stride", "columns", "variables", "normalise"),
)


def get_config() -> konfig.ConfigDict:
    cfg = load_config("base")
    cfg.num_train_steps = 4500
    cfg.aux.update(base="runs/dit", allow_imports=False, data=None, image_size=None)
    cfg.aux.update(batch_size=16, learning_rate=3e-3, checkpoint_every=2000)
    cfg.aux.update(solver="ddim", sample_steps=1, guidance=1.0, teacher_guidance=None)
    aux = cfg.ref.aux
    base = {"source": aux.base, "allow_imports": aux.allow_imports}

    def its(part: str, **changes: object) -> konfig.ConfigDict:
        return training.description_of(part=part, **base, **changes)

    for part in AS_THE_TEACHERS:
        cfg.train_ds[part] = training.data_of(part=part, instead=aux.data, **base)
    cfg.train_ds.image_size = training.reading_of(part="sides", instead=aux.image_size, **base)
    cfg.train_ds.update(kind=its("kind"), channels=its("channels"), codec=its("codec"))
    cfg.init_transform = training.FromModel(**base)
    cfg.model = tasks.Distillation(
        base=tasks.StoredModel(**base),
        teacher_sampler=its(
            "sampler", guidance=its("sampler.guidance", scale=aux.teacher_guidance)
        ),
        steps=aux.sample_steps,
        consistency=diffusion.Consistency(stride=0.12),
        matching=diffusion.FeatureMatching(weight=20.0),
        network=its("network"),
        process=its("process"),
        sampler=diffusion.Sampler(
            solver=aux.solver,
            steps=aux.sample_steps,
            # Beyond this noise level, an image that follows from predicted noise is mostly error.
            grid=diffusion.KarrasGrid(sigma_min=0.6, sigma_max=20.0),
            guidance=diffusion.Guidance(scale=aux.guidance),
        ),
        pixel_margin=its("pixel_margin"),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(
            peak=aux.learning_rate, steps=cfg.ref.num_train_steps, cool_down=0.9
        )
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"], turbo=True)
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    return cfg
