"""Goes on from a stored model: on other classes, at another resolution, or with a new condition.

    python kd_main.py --cfg=configs/finetune.py --cfg.aux.base=runs/dit --cfg.aux.data=~/photos

The network, process, codec, conditions, image size and sampling grid are the base model's.
`finetune.py:CONFIG` takes all else from that config: `ddpm` for an imported DiT, `imagenet/sit`
for a full-size SiT, and `paired` or `text` to add their conditions. `finetune.py:vector` adds a
vector.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, training


def get_config(recipe: str = "dit_v1") -> konfig.ConfigDict:
    cfg = load_config("dit_v1" if recipe == "vector" else recipe)
    if recipe == "vector":
        cfg.model.conditions = (conditions.Vector(),)
    cfg.aux.update(base="runs/dit", allow_imports=False, image_size=None)
    cfg.aux.learning_rate /= 4
    base, trusted = cfg.ref.aux.base, cfg.ref.aux.allow_imports
    cfg.init_transform = training.FromModel(
        source=base, allow_imports=trusted, keep_conditions=True
    )
    cfg.model.network = training.description_of(base, "network", trusted)
    cfg.model.process = training.description_of(base, "process", trusted)
    cfg.model.sampler.grid = training.description_of(base, "sampler.grid", trusted)
    cfg.model.sampler.clip = training.description_of(base, "sampler.clip", trusted)
    cfg.model.sampler.variants = training.description_of(base, "sampler.variants", trusted)
    if "internal_guidance" not in cfg.aux:
        own = training.description_of(base, "sampler.internal_guidance", trusted)
        cfg.model.sampler.internal_guidance = own
    size = cfg.ref.aux.image_size
    cfg.train_ds.image_size = training.description_of(base, "size_for_data", trusted, instead=size)
    if cfg.train_ds.get("flip"):
        cfg.train_ds.flip = None  # The base may read captions or floats.
    cfg.train_ds.channels = training.description_of(base, "channels", trusted)
    cfg.train_ds.codec = training.description_of(base, "codec", trusted)
    return cfg
