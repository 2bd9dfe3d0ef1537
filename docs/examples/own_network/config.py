"""Flow matching on the network in mixer.py, beside this file."""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    import mixer


def get_config() -> konfig.ConfigDict:
    cfg = load_config("flow")
    cfg.model.network = mixer.Mixer(width=64, depth=4)
    return cfg
