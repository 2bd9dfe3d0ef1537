"""Moved to `diffuse.runs.checkpoints`."""

from diffuse.runs.checkpoints import CONTENTS, damage, identity
from diffuse.runs.checkpoints import write_checksums as write

__all__ = ["CONTENTS", "damage", "identity", "write"]
