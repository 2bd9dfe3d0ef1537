"""The config that a run folder holds, for `--resume`."""

import os
from collections.abc import Mapping

from etils import epath
from kauldron import konfig

from diffuse import migrations
from diffuse.config import links, trust
from diffuse.config.objects import CONSTRUCTOR
from diffuse.config.overrides import allow_any_type, apply_overrides, nodes
from diffuse.errors import UserError
from diffuse.runs import checkpoints, descriptions, layout, modules, record
from diffuse.utils import files
from diffuse.utils.trees import Json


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
        modules.use(sources)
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
    if foreign := trust.foreign_code(_read(files.absolute(folder))):
        raise UserError(
            f"The config of {folder} would run {', '.join(foreign[:3])}, which is not one of "
            "diffuse's building blocks. If you trust the run's source, pass --allow_imports."
        )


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
            steps = layout.checkpoint_steps(files.absolute(node.source))
            if base.get("saved_step") in steps[:-1] and node.get("step") is None:
                node.step = base["saved_step"]
            if base.get("revision") and base["source"] == node.source:
                node.revision = base["revision"]
