"""Trains, evaluates or sweeps a config: `python kd_main.py --cfg=configs/dit.py`."""

import sys

from diffuse.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
