"""Keeps the import paths of modules that have moved, since stored configs hold them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

_PACKAGES = ("evals", "launch", "launch.commands", "launch.sweeps")
# By old package and new package, the modules that kept their names.
_BETWEEN_PACKAGES = {
    ("evals", "scores"): "comparability extraction neighbours reference scoring statistics",
    ("launch", "cli"): "beside cluster logs platform request running sample_files",
    (
        "launch.commands",
        "cli.commands",
    ): "export import_ model_flags prepare report sample score train",
    ("launch.sweeps", "cli.sweeping"): "flags planning running worker",
    (
        "launch.sweeps",
        "sweeps",
    ): "display halving jobs local points scheduling slurm slurm_options slurm_task",
    ("models", "models.convert"): "importing",
    ("pretrained", "models.convert"): "official_dit",
    ("reports", "runs"): "failures finding ranking trials values",
    ("tasks", "tasks.detcon"): "mask_pooling views",
    ("training", "training.evaluators"): "probing reconstructions segmentation",
}
MOVED = {
    f"{old}.{name}": f"{new}.{name}"
    for (old, new), names in _BETWEEN_PACKAGES.items()
    for name in names.split()
} | {
    "config.sources": "config.scripts",
    "evals.metrics": "scores.requirements",
    "launch.cli": "cli.main",
    "launch.sweeps.slots": "sweeps.shares",
    "models.backbones": "tasks.detcon.description",
    "models.blocks": "models.serialising",
    "models.slots": "tasks.slots.description",
    "tasks.discovery": "tasks.slots.task",
    "training.evaluator": "training.evaluators.base",
    "training.held_out": "training.evaluators.held_out_loss",
    "training.held_out_evaluator": "training.evaluators.held_out",
    "training.planning": "training.cost",
    "training.processes": "training.hosts",
    "training.sample_evaluators": "training.evaluators.sampling",
}


class _Finder(importlib.abc.Loader):
    def find_spec(self, name: str, *places: object) -> importlib.machinery.ModuleSpec | None:
        package, _, old = name.partition(".")
        if package == "diffuse" and (old in MOVED or old in _PACKAGES):
            return importlib.machinery.ModuleSpec(name, self, is_package=old in _PACKAGES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"diffuse.{new}")


def install() -> None:
    sys.meta_path.append(_Finder())  # type: ignore[arg-type]
