"""The config that a run folder holds, for `--resume`, and whether it runs anyone else's code."""

import importlib
import os
import pkgutil
import types
from collections.abc import Iterator, Mapping

from etils import epath
from kauldron import konfig

from diffuse import migrations
from diffuse.config import links
from diffuse.config.changes import PACKAGES, filled
from diffuse.config.fields import CONSTRUCTOR
from diffuse.config.overrides import allow_any_type, apply_overrides, nodes
from diffuse.errors import UserError
from diffuse.runs import checkpoints, descriptions, modules, record
from diffuse.utils import files
from diffuse.utils.trees import Json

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


def stored_config(
    folder: epath.PathLike,
    overrides: Mapping[str, object],
    *,
    allow_imports: bool = False,
    accept_changes: bool = False,
) -> konfig.ConfigDict:
    """Returns a run's config, which must pass `check_trusted` unless imports are allowed.

    With `allow_imports`, the run's copies of the user's modules are imported from now on.
    """
    run = files.absolute(folder)
    files.check_bucket(run)
    config = _read(run)
    if allow_imports and (sources := modules.read(descriptions.folder(run))):
        modules.put_on_path(sources)
    for name in ("accept_changes", "stop_after_steps"):  # They were for one command.
        config.pop(name, None)
    cfg = konfig.ConfigDict(config | {"workdir": os.fspath(folder)})
    allow_any_type(cfg)
    if accept_changes:
        cfg.accept_changes = True
    links.restore(cfg, (record.read(run) or {}).get("links", {}), overrides)
    apply_overrides(cfg, overrides)
    if not accept_changes:
        _keep_base_step(cfg, checkpoints.newest_contents(run).get("frozen", {}).get("base", {}))
    return cfg


def check_trusted(folder: epath.PathLike) -> None:
    """Refuses a run whose config would run other code than diffuse's. It loads the trainer."""
    if foreign := foreign_code(_read(files.absolute(folder))):
        raise UserError(
            f"The config of {folder} would run {', '.join(foreign[:3])}, which is not one of "
            "diffuse's building blocks. If you trust the run's source, pass --allow_imports."
        )


def foreign_code(config: object) -> list[str]:
    """Names what a config's JSON would run besides diffuse's and its libraries' building blocks.

    A name counts by the object that it leads to: `diffuse.utils.files:os.system` is not diffuse's.
    """
    unknown = {name: _found(name) for name in modules.named_in(config)}
    for known in _building_blocks():
        if not (unknown := {name: x for name, x in unknown.items() if x is not known}):
            break
    return sorted(unknown) + ["the code of its base model"] * _allows_imports(filled(config))


def _building_blocks() -> Iterator[object]:
    """Kauldron's modules come last, since its summaries load TensorFlow."""
    from diffuse.models import serialising

    yield from map(pkgutil.resolve_name, (*serialising.locations(), *_MORE))
    for name in _BUILDING_BLOCKS:
        yield from _exported(name)


def _read(run: epath.Path) -> Json:
    if not (config := record.read_config(run)):
        raise UserError(
            f"{files.shortened(run)} has no {record.CONFIG_FILENAME}, so there is no run to "
            "resume. Give a run's folder, or for a sweep one of its points'."
        )
    contents = checkpoints.newest_contents(run)
    if config.get("accept_changes"):  # The change may never have reached a checkpoint.
        config = contents.get("config") or config
    return migrations.config(config, contents.get("data"))


def _keep_base_step(cfg: konfig.ConfigDict, base: Json) -> None:
    """Where the base has moved on, asks for the checkpoint or commit that the run began with."""
    for _, node in nodes(cfg):
        kind = node.get(CONSTRUCTOR, "") if isinstance(node, konfig.ConfigDict) else ""
        if kind.endswith((":StoredModel", ":FromModel")) and isinstance(node.get("source"), str):
            steps = checkpoints.checkpoint_steps(files.absolute(node.source))
            if base.get("saved_step") in steps[:-1] and node.get("step") is None:
                node.step = base["saved_step"]
            if base.get("revision") and base["source"] == node.source:
                node.revision = base["revision"]


def _exported(module_name: str) -> Iterator[object]:
    module = importlib.import_module(module_name)
    is_ours = module_name.startswith("diffuse.")
    offered = {name: getattr(module, name) for name in module.__all__} if is_ours else vars(module)
    for name, value in offered.items():
        is_librarys = str(getattr(value, "__module__", "")).startswith(_LIBRARIES)
        if name[0] != "_" and is_librarys and not isinstance(value, types.ModuleType):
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
