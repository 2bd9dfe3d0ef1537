"""Decides whether a stored config can be resolved without running anyone else's code."""

import importlib
import pkgutil
import types
from collections.abc import Iterator

from diffuse.config.objects import PACKAGES, filled
from diffuse.runs import modules

# Only these are ever imported to look a name up.
_LIBRARIES = ("diffuse", "flax", "jax", "kauldron", "numpy", "optax")
# What these export builds models and data, and runs no code that an argument names.
_BUILDING_BLOCKS = (
    *(f"diffuse.{name}" for name in PACKAGES),
    *("optax", "optax.contrib", "optax.schedules", "jax.nn", "jax.nn.initializers"),
    *(f"kauldron.{name}" for name in ("losses", "metrics", "optim", "summaries")),
)
_MORE = (
    "diffuse.models.rae:RepresentationAutoencoder",
    "diffuse.pretrained.dinov2:PatchTokens",
    *(f"jax.numpy:{name}" for name in ("bfloat16", "float16", "float32")),
    *(f"kauldron.kd:evals.{name}" for name in ("EveryNSteps", "Once")),
    *(f"kauldron.kd:train.{name}" for name in ("RngStream", "RngStreams")),
    *(f"kauldron.kd:sharding.{name}" for name in ("FSDPSharding", "ShardingStrategy")),
    "kauldron.kd:inspect.Profiler",
)


def foreign_code(config: object) -> list[str]:
    """Names what a config's JSON would run besides diffuse's and its libraries' building blocks.

    A name counts by the object that it leads to: `diffuse.utils.files:os.system` is not diffuse's.
    """
    from diffuse.models import serialising

    known = [value for name in _BUILDING_BLOCKS for value in _exported(name)]
    known += map(pkgutil.resolve_name, (*_MORE, *serialising.locations()))
    identities = set(map(id, known))
    names = sorted(name for name in modules.named_in(config) if id(_found(name)) not in identities)
    return names + ["the code of its base model"] * _allows_imports(filled(config))


def _exported(module_name: str) -> Iterator[object]:
    module = importlib.import_module(module_name)
    is_ours = module_name.startswith("diffuse.")
    offered = {name: getattr(module, name) for name in module.__all__} if is_ours else vars(module)
    for name, value in offered.items():
        is_own = str(getattr(value, "__module__", "")).startswith(_LIBRARIES)
        if name[0] != "_" and is_own and not isinstance(value, types.ModuleType):
            yield value


def _found(name: str) -> object:
    if name.replace(":", ".").partition(".")[0] not in _LIBRARIES or "__" in name:
        return None
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None


def _allows_imports(node: object) -> bool:
    """Takes a config whose arguments all go by name."""
    if isinstance(node, list):
        return any(map(_allows_imports, node))
    if not isinstance(node, dict):
        return False
    return bool(node.get("allow_imports")) or any(map(_allows_imports, node.values()))
