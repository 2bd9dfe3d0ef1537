"""Refuses to go on from a checkpoint that another config, other code or other data made."""

import contextlib
import copy
import dataclasses
import io
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath
from kauldron import konfig

from diffuse import migrations
from diffuse.config import changes, run_config
from diffuse.errors import UserError
from diffuse.models import adapters
from diffuse.runs import checkpoints, descriptions, live_values, modules, record
from diffuse.tasks.picture_losses import PERCEPTUAL
from diffuse.training.encoding import AUTOENCODER, FEATURE_ENCODER
from diffuse.training.pipeline import SETTINGS, Images
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Json

VALUES = "values"
"""Where a checkpoint's contents have `values_in`."""
_FIELDS = {
    AUTOENCODER: "train_ds.codec",
    FEATURE_ENCODER: "train_ds.features",
    PERCEPTUAL: "model.losses.encoder",
}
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
    "train_ds.resizing",  # What counts is the one that is used, which the data's record has.
    "train_ds.source",
    "train_metrics",
    "train_summaries",
    "workdir",
    "writer",
)
# However the config spells them, these are the same if the examples are.
_OF_THE_EXAMPLES = [
    f"train_ds.{name}"
    for name in (*SETTINGS, "image_size", "channels", "kind", "fingerprint")
    if name != "stride"
]
_NO_CHANGE = re.compile(r"model\.conditions\.\d+\.encoder|.*\.allow_imports")
_MEANING_OF_WEIGHTS = ("model", "averages")


class Experiment(NamedTuple):
    """What a trainer is about to train.

    Attributes:
        model: Its `model.json`.
        frozen: The record of each set of frozen weights.
        places: Where the config says that those are. They may have moved.
        values: What `values_in` returns.
    """

    cfg: konfig.ConfigDict | None
    data: Images
    model: Json | None
    frozen: Json
    places: Sequence[str]
    values: Json


def as_begun(data: Images, trained_on: Json) -> Images:
    """Returns the data as a run first read it, whatever the defaults have become."""
    data = data.keeping(trained_on.get("kept", {}))
    if data.resizing == "auto":
        data = dataclasses.replace(data, resizing=trained_on["resizing"])
    readings: list[Json] = [{}, *trained_on["readings"]] if "readings" in trained_on else []
    for options in readings:
        with contextlib.suppress(UserError), contextlib.redirect_stderr(io.StringIO()) as said:
            if (tried := data.keeping(options)).info.fingerprint == trained_on["fingerprint"]:
                break
    else:
        return data
    if options:
        listed = ", ".join(f"train_ds.{name}={value}" for name, value in options.items())
        say(f"note: This run began with data that was read as {listed} reads it, and goes on so.")
    sys.stderr.write(said.getvalue())
    return tried


def check_resume(run: epath.Path, now: Experiment) -> str | None:
    """Returns a notice if the run's new length changes a schedule."""
    _check_frozen(run, now)
    then, config = stored(run), changes.as_json(now.cfg)
    before = then["config"] or config
    at_old_length = _at_length(now.cfg, before.get("num_train_steps"))
    found = _differences(before, at_old_length, now.places)
    if AUTOENCODER in then.get("frozen", {}).keys() & now.frozen:  # It may have moved.
        found = [change for change in found if not changes.within(change.path, ["train_ds.codec"])]
    trained_on = then["data"] or now.data.record()
    data = as_begun(now.data, trained_on).record()
    flips, flipped = data["settings"]["flip"], trained_on["settings"].get("flip")
    if is_same_data := trained_on["fingerprint"] == data["fingerprint"]:
        found = [change for change in found if not changes.within(change.path, _OF_THE_EXAMPLES)]
        found += [changes.Change("train_ds.flip", flipped, flips)] * (flipped == (not flips))
        if (resized := trained_on["resizing"]) != data["resizing"]:
            found.append(changes.Change("train_ds.resizing", resized, data["resizing"]))
    lines = _described(found, before, at_old_length) + _edited(run, _bound_parts(config))
    values = live_values.changed(then.get(VALUES, {}), now.values)
    if is_same_data:
        lines = lines or [f"{name}: it has changed" for name in values]
    else:
        lines.append(f"the data: {trained_on['name']} then; {data['name']} now, with other content")
    if (step := checkpoints.saved_step(run)) > config["num_train_steps"]:
        lines.append(f"num_train_steps: {config['num_train_steps']} now, and it is at step {step}")
    if lines := lines or _other_model(run, now):
        raise UserError(
            f"{run} was trained with other settings.\n  " + "\n  ".join(lines) + "\n"
            f"To go on as it was, pass {_resume_flags(run, now)} alone, which also holds if "
            "a release has changed the config's defaults. To go on with these changes, add "
            "--accept_changes. Or choose another --workdir."
        )
    if not _differences(at_old_length, config):
        return None
    return (
        f"The run is now {config['num_train_steps']} steps long, which changes its schedule from "
        "here on. To pause a run without that, use --stop_at."
    )


def check_evaluation(run: epath.Path, now: Experiment) -> None:
    _check_frozen(run, now)
    if now.cfg is None:
        return
    config = changes.as_json(now.cfg)
    before = stored(run)["config"] or config
    found = _differences(before, config, now.places)
    found = [change for change in found if changes.within(change.path, _MEANING_OF_WEIGHTS)]
    lines = _described(found, before, config) + _edited(run, config.get("model"))
    if lines := lines or _other_model(run, now):
        raise UserError(
            f"{run} holds another model than this config builds.\n  " + "\n  ".join(lines) + "\n"
            f"Pass the overrides that it was trained with, or {_resume_flags(run, now)}."
        )


def values_in(config: Json | None, data: Images) -> Json:
    """Returns what identifies the state that the user's code reads, which no file holds."""
    found: Json = live_values.digests(modules.named_in(_bound_parts(config or {})))
    return found | ({"what train_ds.transform does": data.probe} if data.probe else {})


def _check_frozen(run: epath.Path, now: Experiment) -> None:
    """Frozen weights are known by their hashes, wherever they are."""
    for name, then in checkpoints.newest_contents(run).get("frozen", {}).items():
        hashes = [key for key in then.keys() & now.frozen.get(name, {}) if key.endswith("sha256")]
        if all(now.frozen[name][key] == then[key] for key in hashes):
            continue
        field = _FIELDS.get(
            name, "model.conditions[N].encoder" if "encoder" in name else "aux.base"
        )
        way_back = f"Say where the original is now, with --cfg.{field}=PLACE."
        step, base = then.get("saved_step"), now.frozen[name]
        if step != base.get("saved_step") and step in checkpoints.checkpoint_steps(
            files.absolute(base["source"])
        ):
            way_back = f"To go on with step {step}, pass {_resume_flags(run, now)} alone."
        raise UserError(
            f"{files.shortened(run)} was trained with another {name}. "
            f"{adapters.what_changed(then, base)}\n{way_back} To train on with this one, add "
            "--accept_changes. Or choose another --workdir."
        )


def _other_model(run: epath.Path, now: Experiment) -> list[str]:
    """The same config builds another model if a base or the data behind it is another."""
    described = descriptions.folder(run)
    if now.model is None or not (described / descriptions.FILENAME).exists():
        return []
    found = descriptions.differences(described, now.model)
    return [f"{descriptions.FILENAME} has another {path}" for path in found[:5]]


def _resume_flags(run: epath.Path, now: Experiment) -> str:
    has_own_code = now.cfg is not None and run_config.foreign_code(changes.as_json(now.cfg))
    return shlex.join(
        [f"--resume={files.shortened(run)}", *["--allow_imports"] * bool(has_own_code)]
    )


def _bound_parts(config: Json) -> Json:
    return {name: part for name, part in config.items() if name not in _FREE}


def _edited(run: epath.Path, part: object) -> list[str]:
    """Names the user's files behind a part of the config, if they differ from the run's copies."""
    folder = descriptions.folder(run)
    edited = modules.edited(modules.read(folder), modules.needed(modules.named_in(part)))
    copies = files.shortened(folder / modules.FOLDER)
    return [f"{file}: its code differs from the copy in {copies}" for file in edited]


def stored(run: epath.Path) -> Json:
    """`config.json` may be that of a later start, which never reached a save."""
    contents = checkpoints.newest_contents(run)
    if "data" in contents:
        return contents
    config, data = record.read_config(run), (record.read(run) or {}).get("data")
    return {"config": config, "data": data and migrations.data(data, config)}


def _at_length(cfg: konfig.ConfigDict, steps: int | None) -> Json:
    """Returns the config as it is for that many steps, with every field that follows from it."""
    copied = copy.deepcopy(cfg)
    copied.num_train_steps = steps
    return changes.as_json(copied)


def _differences(before: Json, config: Json, places: Sequence[str] = ()) -> list[changes.Change]:
    # A student is trained to take the steps of its own grid.
    trained_on = ["model.sampler.grid"] if "teacher_sampler" in config.get("model", {}) else []
    return [
        change
        for change in changes.differences(before, config)
        if (changes.within(change.path, trained_on) or not changes.within(change.path, _FREE))
        and not (change.new in places or _NO_CHANGE.fullmatch(change.path))
    ]


def _described(found: list[changes.Change], before: Json, config: Json) -> list[str]:
    """Names a change by the `aux` field that it follows from, if there is one."""
    aux = changes.differences({"aux": before.get("aux")}, {"aux": config.get("aux")})
    named = (next((a for a in aux if a[1:] == change[1:]), change) for change in found)
    return list(dict.fromkeys(map(str, named)))
