"""Refuses to go on from a checkpoint that another config or other data made."""

import copy
from typing import Any

from etils import epath

from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.runs import checkpoints, record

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
_MEANING_OF_WEIGHTS = ("model", "averages", "train_ds.image_size", "train_ds.channels")


def check_resume(run: epath.Path, cfg: Any, data: dict[str, Any]) -> str | None:
    """Returns a notice if the run's new length changes a schedule."""
    stored, config = _stored(run), changes.as_json(cfg)
    before = stored["config"] or config
    at_old_length = _at_length(cfg, before.get("num_train_steps"))
    lines = _described(_differences(before, at_old_length), before, at_old_length)
    trained_on = stored["data"] or data
    if trained_on["fingerprint"] != data["fingerprint"]:
        lines.append(f"the data: {trained_on['name']} then; {data['name']} now, with other content")
    if lines:
        raise UserError(
            f"{run} was trained with other settings.\n  " + "\n  ".join(lines) + "\n"
            "Choose another --workdir, or pass --accept_changes to go on from its checkpoint."
        )
    if not _differences(at_old_length, config):
        return None
    return (
        f"The run is now {config['num_train_steps']} steps long, which changes its schedule from "
        "here on. To pause a run without that, use --stop_at."
    )


def check_evaluation(run: epath.Path, config: dict[str, Any]) -> None:
    before = _stored(run)["config"] or config
    found = _differences(before, config)
    found = [change for change in found if changes.within(change.path, _MEANING_OF_WEIGHTS)]
    if lines := _described(found, before, config):
        raise UserError(
            f"{run} holds another model than this config builds.\n  " + "\n  ".join(lines) + "\n"
            "Pass the overrides that it was trained with."
        )


def _stored(run: epath.Path) -> dict[str, Any]:
    """`config.json` may be that of a later start, which never reached a save."""
    contents = checkpoints.newest_contents(run)
    if "data" in contents:
        return contents
    return {"config": record.read_config(run), "data": (record.read(run) or {}).get("data")}


def _at_length(cfg: Any, steps: int | None) -> dict[str, Any]:
    """Returns the config as it is for that many steps, with every field that follows from it."""
    copied = copy.deepcopy(cfg)
    copied.num_train_steps = steps
    return changes.as_json(copied)


def _differences(before: dict[str, Any], config: dict[str, Any]) -> list[changes.Change]:
    return [c for c in changes.differences(before, config) if not changes.within(c.path, _FREE)]


def _described(
    found: list[changes.Change], before: dict[str, Any], config: dict[str, Any]
) -> list[str]:
    """Names a change by the `aux` field that it follows from, if there is one."""
    aux = changes.differences({"aux": before.get("aux")}, {"aux": config.get("aux")})
    named = (next((a for a in aux if a[1:] == change[1:]), change) for change in found)
    return list(dict.fromkeys(map(str, named)))
