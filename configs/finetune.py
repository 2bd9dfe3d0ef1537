"""Fine-tunes a stored model: on other classes, at another resolution, or with a new condition.

    python kd_main.py --cfg=configs/finetune.py --cfg.aux.base=runs/dit --cfg.aux.data=~/photos

The network, process, codec, conditions, image size and sampling grid are the base model's, and the
rest is `dit`'s. `finetune.py:CONFIG` takes the rest from that config: `ddpm` for an imported DiT,
`imagenet/sit` for a full-size SiT, and `paired` or `text` to add their conditions.
`finetune.py:vector` adds a vector.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, diffusion, training


def get_config(recipe: str = "") -> konfig.ConfigDict:
    is_default = recipe in ("", "vector")
    cfg = load_config("dit" if is_default else recipe)
    if recipe == "vector":
        cfg.model.conditions = (conditions.Vector(),)
    cfg.aux.update(base="runs/dit", allow_imports=False, image_size=None, length=None)
    cfg.aux.learning_rate /= 4
    aux = cfg.ref.aux

    def its(part: str, **changes: object) -> konfig.ConfigDict:
        return training.description_of(aux.base, part, aux.allow_imports, **changes)

    cfg.init_transform = training.FromModel(
        source=aux.base, allow_imports=aux.allow_imports, keep_conditions=True
    )
    cfg.model.network = its("network")
    cfg.model.process = its("process")
    sampler = cfg.model.sampler
    for field in ("grid", "clip", "variants"):
        sampler[field] = its(f"sampler.{field}")
    if is_default:
        # `dit` states its timesteps for the linear path, and the base may have any. This is the
        # same density as noise levels. The base knows where to guide, and whether it has a head.
        cfg.model.objective.times = diffusion.LogNormalNoise(mean=0.0, deviation=1.4)
        cfg.aux.internal_guidance = None
        sampler.guidance.interval = its("sampler.guidance.interval")
        sampler.internal_guidance = its("sampler.internal_guidance", scale=aux.internal_guidance)
    elif "internal_guidance" not in cfg.aux:
        sampler.internal_guidance = its("sampler.internal_guidance")

    for part, given in ("image_size", aux.image_size), ("length", aux.length), ("normalise", None):
        cfg.train_ds[part] = training.reading_of(aux.base, part, aux.allow_imports, given)
    cfg.train_ds.update(kind=its("kind"), channels=its("channels"), codec=its("codec"))
    if cfg.train_ds.get("flip"):
        cfg.train_ds.flip = None  # The base may read captions or floats.
    return cfg
