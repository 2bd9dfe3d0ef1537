"""Refuses to go on from a checkpoint that another config, other code or other data made."""

import copy
import re
from collections.abc import Sequence

from etils import epath
from kauldron import konfig

from diffuse import files
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.models import adapters
from diffuse.runs import checkpoints, descriptions, modules, record
from diffuse.trees import Json

# These leave the experiment the same. `aux` counts where it is used, and the data by its content.
_FREE = (
    "accept_changes",
    "aux",
    "checkpointer",
    "evals",
    "fsdp",
    "init_transform",
    "log_metrics_every",
    "log_metrics_seconds",
    "log_summaries_every",
    "microbatches",
    "model.base",
    "model.network.remat",
    "model.network.scan",
    "model.sampler",
    "num_train_steps",
    "profiler",
    "sharding",
    "stop_after_steps",
    "train_ds.cache",
    "train_ds.num_workers",
    "train_ds.source",
    "train_metrics",
    "train_summaries",
    "workdir",
    "writer",
)
_ENCODER = re.compile(r"model\.conditions\.\d+\.encoder")
_MEANING_OF_WEIGHTS = ("model", "averages", "train_ds.image_size", "train_ds.channels")


def check_frozen(run: epath.Path, frozen: Json) -> None:
    """Frozen weights are known by their hashes, wherever they are."""
    for name, then in checkpoints.newest_contents(run).get("frozen", {}).items():
        if name in frozen and frozen[name]["sha256"] != then["sha256"]:
            field = "model.conditions[N].encoder" if name.endswith("encoder") else "aux.base"
            raise UserError(
                f"{files.shortened(run)} was trained with another {name}. "
                f"{adapters.what_changed(then, frozen[name])}\n"
                f"Say where the original is now, with --cfg.{field}=PLACE. To train on with this "
                "one, add --accept_changes. Or choose another --workdir."
            )


def check_resume(
    run: epath.Path, cfg: konfig.ConfigDict, data: Json, places: Sequence[str] = ()
) -> str | None:
    """Returns a notice if the run's new length changes a schedule.

    `places` are those of the frozen weights, which may have moved.
    """
    stored, config = _stored(run), changes.as_json(cfg)
    before = stored["config"] or config
    at_old_length = _at_length(cfg, before.get("num_train_steps"))
    lines = _described(_differences(before, at_old_length, places), before, at_old_length)
    lines += _edited(run, {k: v for k, v in config.items() if k not in _FREE})
    trained_on = stored["data"] or data
    if trained_on["fingerprint"] != data["fingerprint"]:
        lines.append(f"the data: {trained_on['name']} then; {data['name']} now, with other content")
    if lines:
        raise UserError(
            f"{run} was trained with other settings.\n  " + "\n  ".join(lines) + "\n"
            f"To go on as it was, pass --resume={files.shortened(run)} alone, which also holds if "
            "a release has changed the config's defaults. To go on with these changes, add "
            "--accept_changes. Or choose another --workdir."
        )
    if not _differences(at_old_length, config):
        return None
    return (
        f"The run is now {config['num_train_steps']} steps long, which changes its schedule from "
        "here on. To pause a run without that, use --stop_at."
    )


def check_evaluation(run: epath.Path, config: Json, places: Sequence[str] = ()) -> None:
    before = _stored(run)["config"] or config
    found = _differences(before, config, places)
    found = [change for change in found if changes.within(change.path, _MEANING_OF_WEIGHTS)]
    if lines := _described(found, before, config) + _edited(run, config.get("model")):
        raise UserError(
            f"{run} holds another model than this config builds.\n  " + "\n  ".join(lines) + "\n"
            f"Pass the overrides that it was trained with, or --resume={files.shortened(run)}."
        )


def _edited(run: epath.Path, part: object) -> list[str]:
    """Names the user's files behind a part of the config, if they differ from the run's copies."""
    folder = descriptions.folder(run)
    edited = modules.edited(modules.read(folder), modules.needed(modules.named_in(part)))
    copies = files.shortened(folder / modules.FOLDER)
    return [f"{file}: its code differs from the copy in {copies}" for file in edited]


def _stored(run: epath.Path) -> Json:
    """`config.json` may be that of a later start, which never reached a save."""
    contents = checkpoints.newest_contents(run)
    if "data" in contents:
        return contents
    return {"config": record.read_config(run), "data": (record.read(run) or {}).get("data")}


def _at_length(cfg: konfig.ConfigDict, steps: int | None) -> Json:
    """Returns the config as it is for that many steps, with every field that follows from it."""
    copied = copy.deepcopy(cfg)
    copied.num_train_steps = steps
    return changes.as_json(copied)


def _differences(before: Json, config: Json, places: Sequence[str] = ()) -> list[changes.Change]:
    return [
        change
        for change in changes.differences(before, config)
        if not changes.within(change.path, _FREE)
        and not (change.new in places or _ENCODER.fullmatch(change.path))
    ]


def _described(found: list[changes.Change], before: Json, config: Json) -> list[str]:
    """Names a change by the `aux` field that it follows from, if there is one."""
    aux = changes.differences({"aux": before.get("aux")}, {"aux": config.get("aux")})
    named = (next((a for a in aux if a[1:] == change[1:]), change) for change in found)
    return list(dict.fromkeys(map(str, named)))
