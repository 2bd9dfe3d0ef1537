"""Upgrades what earlier releases stored, as it is read. No other file knows of a release.

A block of a `model.json` may also lack a field that was added later. That field's default is
therefore what earlier models did, and must never change.
"""

import asyncio
import concurrent.futures
import contextlib
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from etils import epath

from diffuse.utils import files
from diffuse.utils.trees import Json

STATE_ADDED_LATER = ("collections.skipped_updates.causes",)
"""Arrays of the train state that an earlier checkpoint lacks. They start at zero."""

_LABELS = [{"label_column": column} for column in ("none", "folders", 2, 3, 4)]
# The options that give what 7ca1773 and acf8ec6 read, where the default has changed since.
_EARLIER_READINGS: list[Json] = [
    *_LABELS,
    *({"split": "all"} | labels for labels in ({}, *_LABELS)),
    *({"white": white} for white in (65535, 255, 1)),
    {"all_images": True},
    {"all_images": True, "label_column": "folders"},
    {"turn_masks": False},
    {"caption_column": "txt"},
    {"on_error": "skip"},
]
_DEFINING_MODULE = re.compile(r"diffuse\.(conditions|diffusion|nn|optim|tasks|training)\.\S+:(\w+)")
_GRID_OF_STUDENTS = {"type": "karras_grid", "sigma_min": 0.6, "sigma_max": 20.0}
_NO_INTERNAL_GUIDANCE = {"type": "internal_guidance", "scale": 1.0, "interval": None}
# What the settings of a row of scores left out while it was unused.
_UNUSED_SETTINGS: dict[str, Json] = {
    "sampler": {"variants": [], "internal_guidance": _NO_INTERNAL_GUIDANCE},
    "guidance": {"on": None},
    "uniform_grid": {"stop": 0.0},
}


def model(record: Json) -> Json:
    """Takes a `model.json`."""
    if record.get("task") == "generation":
        record = {"missing": None} | record
    if record["format_version"] >= 3:
        return record
    if record.get("task") == "reconstruction":
        return {"encoder_sha256": "", "encoder_revision": ""} | record
    if record.get("task") != "generation":
        return record
    is_student = _GRID_OF_STUDENTS.items() <= record.get("sampler", {}).get("grid", {}).items()
    objective = {"type": "consistency"} if is_student else None
    return {
        "kind": {"type": "image"},
        "pixel_margin": 0.0,
        "conditions": [],
        "any_size": False,
        "objective": objective,
    } | record


def checkpoint(contents: Json) -> Json:
    """Takes the contents of a checkpoint."""
    contents["data"] = contents["data"] and data(contents["data"], contents["config"])
    if contents["format_version"] >= 3:
        return contents
    contents["config"] = _with_public_names(contents["config"])
    return {"bfloat16_products": False, "frozen": {}, "values": {}, "seconds": 0.0} | contents


def data(record: Json, config: Json | None) -> Json:
    """Takes a run's record of its data, and its config."""
    record = {"resizing": "exact"} | record
    if "settings" in record:
        return record
    given = (config or {}).get("train_ds", {})
    settings = {name: value for name, value in given.items() if not isinstance(value, dict)}
    settings |= {"flip": given.get("flip", False)} if config else {}
    return record | {
        "source": settings.get("source", record["name"]),
        "settings": settings,
        "kept": {"picking": "even"},
        "readings": _EARLIER_READINGS,
        # 7ca1773 never antialiased DINOv2's position table, and did not name its teacher.
        "antialiased": record.get("teacher", "").endswith("_antialiased"),
    }


def config(stored: Json, trained_on: Json | None = None) -> Json:
    """Takes the `config.json` of a run, and the record of the data that it trained on."""
    stored = _with_public_names(stored)
    source = stored.get("train_ds", {}).get("source")
    is_teachers = isinstance(source, dict) and source["__qualname__"].endswith(":data_of")
    if is_teachers and trained_on and "fingerprint" not in stored["train_ds"]:
        # `distill` took only the name of the teacher's data, or else Fashion-MNIST.
        source["instead"] = stored["aux"]["data"] = source.get("instead") or trained_on["name"]
    return stored


def shards(manifest: Json) -> Json:
    """Takes a `prepared.json`."""
    added: Json = {"masks": None, "mask_ids_vary": False, "features_sha256": None}
    return added | {"has_missing": False, "kind": {}, "sequences": []} | manifest


def settings(node: Any) -> Any:
    """Takes an evaluator's settings, from a row of `metrics.jsonl` or from `sweep.json`."""
    if not isinstance(node, dict):
        return node
    unused = _UNUSED_SETTINGS.get(str(node.get("type")), {})
    return unused | {name: settings(value) for name, value in node.items()}


@contextlib.contextmanager
def arrays_of(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """Yields the folder of a checkpoint's Orbax tree.

    Below a name such as `Projects [2026]`, 7ca1773 wrote every array and no index of them. That
    index is built in a temporary folder, so the checkpoint stays as it is.
    """
    from orbax.checkpoint import type_handlers  # It takes seconds to load.

    tree = checkpoint / "default"
    if files.is_remote(tree) or type_handlers.is_ocdbt_checkpoint(tree):
        yield tree
        return
    with tempfile.TemporaryDirectory() as name:
        view = files.absolute(name)
        for part in files.names_in(tree):
            os.symlink(tree / part, view / part)
        merge = type_handlers.merge_ocdbt_per_process_files(
            view, type_handlers.get_ts_context(), use_zarr3=False
        )
        # A notebook's own thread runs an event loop already.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, merge).result()
        yield view


def _with_public_names(node: Any) -> Any:
    """A config that was overridden from Python named each class by the module that defined it."""
    if isinstance(node, list):
        return [_with_public_names(item) for item in node]
    if not isinstance(node, dict):
        return node
    upgraded = {key: _with_public_names(value) for key, value in node.items()}
    for key in node.keys() & {"__qualname__", "__const__"}:
        if found := _DEFINING_MODULE.fullmatch(str(node[key])):
            # It is read and not imported, since JAX's flags may not be set yet.
            offered = (pathlib.Path(__file__).parent / found[1] / "__init__.py").read_text()
            if f'"{found[2]}"' in offered:
                upgraded[key] = f"diffuse.{found[1]}:{found[2]}"
    return upgraded
