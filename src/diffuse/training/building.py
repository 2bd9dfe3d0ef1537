"""From a config to a trainer, and `diffuse.train`."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from kauldron import konfig

from diffuse.config import links
from diffuse.config.config_files import load_config
from diffuse.config.overrides import apply_overrides
from diffuse.config.resolving import resolve
from diffuse.data import in_memory
from diffuse.errors import UserError
from diffuse.kinds import Image, named
from diffuse.models.model import Model
from diffuse.tasks import Generation
from diffuse.tasks.protocol import network_of
from diffuse.training import hosts
from diffuse.training.step import AVERAGES
from diffuse.training.trainer import Trainer
from diffuse.utils import files
from diffuse.utils.progress import say


def build(cfg: konfig.ConfigDict) -> Trainer:
    trainer = resolve(cfg)
    if not isinstance(trainer, Trainer):
        raise UserError(
            f"The config builds a {type(trainer).__module__}.{type(trainer).__name__}. Start it "
            "from diffuse's subclass of Kauldron's trainer: `cfg = training.Trainer()`."
        )
    return trainer


def summary(trainer: Trainer) -> str:
    params, frozen = (
        sum(leaf.size for leaf in jax.tree.leaves(tree))
        for tree in (trainer.state_shapes.params, trainer.trainstep.frozen_shapes)
    )
    network = type(network_of(trainer.model)).__name__
    data = trainer.train_ds
    noun = "images" if isinstance(data.model_kind, Image) else "examples"
    noun = noun if len(data.sliding) == len(data.dataset) else "windows"
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    start = f", resuming at step {trainer.saved_step}" if trainer.saved_step else ""
    return "\n".join(
        [
            f"Model     {network}, {params:,} parameters"
            + f", and {frozen:,} frozen" * bool(frozen),
            f"Training  {len(data.sliding):,} {noun}, "
            f"{trainer.num_train_steps:,} steps at batch {data.batch_size}{start}",
            f"Devices   {', '.join(f'{count} × {kind}' for kind, count in kinds.items())}"
            + ", with bfloat16 products" * bool(trainer.bfloat16_products),
            f"Folder    {files.shortened(trainer.workdir)}",
        ]
    )


@contextlib.contextmanager
def _called_data(file: str) -> Iterator[None]:
    """In errors, data from memory has the name of its argument, and not of its copy's file."""
    try:
        yield
    except UserError as error:
        path = re.compile(rf"(?:[^\s(]*/)?{re.escape(file)}")
        error.args = (path.sub("`data`", str(error)),)
        raise


def _setting(cfg: konfig.ConfigDict, name: str) -> Any:
    value = cfg.train_ds.get(name)
    return konfig.resolve(value) if isinstance(value, konfig.ConfigDict) else value


def train(
    config: str | os.PathLike[str] | konfig.ConfigDict,
    data: epath.PathLike | in_memory.Data | None = None,
    workdir: epath.PathLike | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Model | None:
    """Trains as the launcher does, or goes on with the run in `workdir`, and returns the model.

    Args:
        config: `FILE[:ARG]`, a shipped config's name, or what `load_config` returned, which
            the other arguments then change.
        data: Anything that `aux.data` takes; an array of images; a mapping of arrays with a
            `.npz`'s keys; or an object with `__len__` and `__getitem__`, whose items are images,
            `(image, label)` pairs or mappings. Up to 1 GiB of it is saved in the run's `data/`
            folder, so that the run resumes and scores like any other. More is read in place.
        workdir: The run folder. By default, `runs/<config>`.
        overrides: Values by path, such as `{"num_train_steps": 500}`. They may be functions and
            dataclasses of your own.

    Returns:
        The model with its averaged weights, or `None` for a task that generates nothing.
    """
    cfg = config if isinstance(config, konfig.ConfigDict) else load_config(config)
    links.check_all_are_read(cfg, overrides or {})
    apply_overrides(cfg, {**(overrides or {}), **({} if workdir is None else {"workdir": workdir})})
    if not cfg.get("workdir"):
        raise UserError("The config names no run folder. Pass `workdir`.")
    with contextlib.ExitStack() as until_done, contextlib.ExitStack() as unless_started:
        if data is not None:
            if not isinstance(data, str | os.PathLike) and not in_memory.is_saved(data):
                say("note: The data is read in place. To resume, call diffuse.train with it again.")
                data = until_done.enter_context(in_memory.lent(data))
            if not isinstance(data, str | os.PathLike):
                folder, size = files.absolute(cfg.workdir) / "data", _setting(cfg, "image_size")
                kind = named(_setting(cfg, "kind") or "images")
                floats = bool(cfg.train_ds.get("floats")) or kind.dtype == "float32"
                saved = in_memory.saved(data, folder, size, keeps_floats=floats)
                data = file = unless_started.enter_context(saved)
                unless_started.enter_context(_called_data(file.name))
            field = "aux.data" if "data" in cfg.get("aux", ()) else "train_ds.source"
            apply_overrides(cfg, {field: data})
        trainer = build(cfg)

        def begin(step: int) -> None:
            unless_started.pop_all()
            if step < trainer.last_step:
                say(summary(trainer))

        state, _ = trainer.train(show_progress=True, on_start=begin)
    if not isinstance(trainer.model, Generation):
        return None
    # Not through `load`, which would need leave to import what the run and its base name.
    first = next(iter(trainer.averages), None)
    params = state.collections[AVERAGES][first] if first else state.params
    return trainer.model.trained(jax.device_get(hosts.whole(params)))
