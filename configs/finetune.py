"""Goes on from a stored model, on other classes or at another resolution.

    python kd_main.py --cfg=configs/finetune.py --cfg.aux.base=runs/dit --cfg.aux.data=~/photos

The network, process, codec and sampling grid are the base model's. `finetune.py:CONFIG` takes
all else from that config: `ddpm` for an imported DiT, `imagenet/sit` for a full-size SiT.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import training


def get_config(recipe: str = "dit") -> konfig.ConfigDict:
    cfg = load_config(recipe)
    cfg.aux.base = "runs/dit"
    cfg.aux.learning_rate /= 4
    base = cfg.ref.aux.base
    cfg.init_transform = training.FromModel(source=base)
    cfg.model.network = training.description_of(base, "network")
    cfg.model.process = training.description_of(base, "process")
    cfg.model.sampler.grid = training.description_of(base, "sampler.grid")
    cfg.model.sampler.clip = training.description_of(base, "sampler.clip")
    cfg.train_ds.channels = training.description_of(base, "channels")
    cfg.train_ds.codec = training.description_of(base, "codec")
    return cfg
