"""How closely `invert` and then `sample` return images that a run never trained on.

python kd_main.py --cfg=dit_v1 --cfg.train_ds.hold_out=256 --workdir=runs/held_out
python benchmarks/inversion.py runs/held_out
"""

import argparse

import numpy as np
from kauldron import konfig

import diffuse
from diffuse.config.stored import stored_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run with held-out images")
    run = parser.parse_args().run
    held_out = konfig.resolve(stored_config(run, {})).train_ds.held_out
    batch = held_out.read(range(min(len(held_out), 256)))
    model = diffuse.load(run)
    labels = batch["label"] if model.class_names else None
    noise = model.invert(batch["image"], labels)
    again = model.sample(noise=noise, labels=labels, solver="heun", guidance=1)
    errors = np.abs(again - batch["image"].astype(float)).mean(axis=(1, 2, 3))
    print(f"{len(errors)} images: {errors.mean():.3f} grey levels, and at worst {errors.max():.3f}")


if __name__ == "__main__":
    main()
