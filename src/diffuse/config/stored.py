"""The config that a run folder holds, for `--resume`."""

import os
from collections.abc import Mapping

from etils import epath
from kauldron import konfig

from diffuse import files
from diffuse.config import links
from diffuse.config.overrides import allow_any_type, apply_overrides
from diffuse.errors import UserError
from diffuse.runs import checkpoints, descriptions, modules, record


def stored_config(folder: epath.PathLike, overrides: Mapping[str, object]) -> konfig.ConfigDict:
    """Returns a run's config. Its copies of the user's modules are imported from now on."""
    run = files.absolute(folder)
    files.check_bucket(run)
    if not (config := record.read_config(run)):
        raise UserError(
            f"{folder} has no {record.CONFIG_FILENAME}, so there is no run to resume. Give a run's "
            "folder, or for a sweep one of its points'."
        )
    if config.get("accept_changes"):  # The change may never have reached a checkpoint.
        config = checkpoints.newest_contents(run).get("config") or config
    if sources := modules.read(descriptions.folder(run)):
        modules.use(sources)
    for name in ("accept_changes", "stop_after_steps"):  # They were for one command.
        config.pop(name, None)
    cfg = konfig.ConfigDict(config | {"workdir": os.fspath(folder)})
    allow_any_type(cfg)
    links.restore(cfg, (record.read(run) or {}).get("links", {}), overrides)
    apply_overrides(cfg, overrides)
    return cfg
