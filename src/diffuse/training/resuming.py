"""Refuses to go on from a checkpoint that another config or other data made."""

from typing import Any

from etils import epath

from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.progress import say
from diffuse.runs import record

# These change nothing that is trained. `aux` counts where it is used, and the data by its content.
_FREE = (
    "accept_changes",
    "aux",
    "checkpointer",
    "evals",
    "init_transform",
    "log_metrics_every",
    "log_summaries_every",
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


def check_resume(run: epath.Path, config: dict[str, Any], data: dict[str, Any]) -> None:
    before = record.read_config(run) or config
    steps = before.get("num_train_steps"), config.get("num_train_steps")
    found = _differences(before, config)
    following = [change for change in found if change[1:] == steps]
    lines = _described([change for change in found if change not in following], before, config)
    stored = (record.read(run) or {}).get("data", data)
    if stored["fingerprint"] != data["fingerprint"]:
        lines.append(f"the data: {stored['name']} then; {data['name']} now, with other content")
    if lines:
        raise UserError(
            f"{run} was trained with other settings.\n  " + "\n  ".join(lines) + "\n"
            "Choose another --workdir, or pass --accept_changes to go on from its checkpoint."
        )
    if following:
        say(f"note: The run is now {steps[1]} steps long, which changes its schedule from here on.")


def check_evaluation(run: epath.Path, config: dict[str, Any]) -> None:
    before = record.read_config(run) or config
    found = _differences(before, config)
    found = [change for change in found if changes.within(change.path, _MEANING_OF_WEIGHTS)]
    if lines := _described(found, before, config):
        raise UserError(
            f"{run} holds another model than this config builds.\n  " + "\n  ".join(lines) + "\n"
            "Pass the overrides that it was trained with."
        )


def _differences(before: dict[str, Any], config: dict[str, Any]) -> list[changes.Change]:
    return [c for c in changes.differences(before, config) if not changes.within(c.path, _FREE)]


def _described(
    found: list[changes.Change], before: dict[str, Any], config: dict[str, Any]
) -> list[str]:
    """Names a change by the `aux` field that it follows from, if there is one."""
    aux = changes.differences({"aux": before.get("aux")}, {"aux": config.get("aux")})
    named = (next((a for a in aux if a[1:] == change[1:]), change) for change in found)
    return list(dict.fromkeys(map(str, named)))
