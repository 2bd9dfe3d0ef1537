"""Chooses whether a run's matmuls take bfloat16 inputs."""

import flax.linen as nn
from etils import epath

from diffuse.nn.cpu.matmul import has_bfloat16_units
from diffuse.nn.mesh import is_one_cpu
from diffuse.runs import checkpoints
from diffuse.tasks import Generation

KEY = "bfloat16_products"
"""Where a checkpoint's contents record the choice."""


def uses_bfloat16_products(task: nn.Module, run: epath.Path) -> bool:
    """A resumed run keeps its precision. A new one uses them where they were measured to pay."""
    if contents := checkpoints.newest_contents(run):
        return contents[KEY]
    has_default_dtype = isinstance(task, Generation) and vars(task.network).get("dtype") is None
    return has_default_dtype and is_one_cpu() and has_bfloat16_units()
