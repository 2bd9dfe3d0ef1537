"""The launcher's flags, checked as far as they can be without loading the trainer."""

import argparse
import dataclasses
import json
import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from typing import Any, Self

from etils import epath
from kauldron import konfig

from diffuse.config import links
from diffuse.config.config_files import load_config
from diffuse.config.overrides import Typed, apply_overrides
from diffuse.config.run_config import stored_config
from diffuse.errors import UserError, suggest
from diffuse.runs import record
from diffuse.utils import files


@dataclasses.dataclass(frozen=True)
class Request:
    flags: argparse.Namespace
    overrides: dict[str, Any]
    jax_flags: dict[str, str]

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        overrides: dict[str, Any] = {}
        jax_flags: dict[str, str] = {}
        for name, value, _ in _split(flags.open_flags):
            if name.startswith(("cfg.", "config.")):
                overrides[name.partition(".")[2]] = Typed("true" if value is None else value)
            elif name.startswith("jax_"):
                jax_flags[name] = "true" if value is None else value
            elif name.startswith("nojax_"):
                jax_flags[name.removeprefix("no")] = "false"
            else:
                known = set(vars(flags)) - {"open_flags", "argv"}
                raise UserError(f"There is no flag --{name}. {suggest(name, known)}")
        if flags.resume is not None:
            _check_resume(flags)
        elif not flags.cfg:
            raise UserError("No config is named. Pass one, such as --cfg=configs/dit.py.")
        if flags.workdir is not None:
            overrides["workdir"] = flags.workdir
        if flags.stop_at is not None:
            overrides["stop_after_steps"] = flags.stop_at
        request = cls(flags, overrides | _sweep_config(flags.sweep_config), jax_flags)
        if flags.from_run and not request.evaluates:
            raise UserError("--from_run only supplies weights to evaluate. Add --eval_names.")
        if flags.all_checkpoints and not (request.evaluates or flags.mode == "train_eval"):
            raise UserError("--all_checkpoints chooses what to evaluate. Add --eval_names.")
        if flags.prefix and flags.bucket is None:
            raise UserError("--prefix is a folder within --bucket. Add --bucket.")
        return request

    @property
    def evaluates(self) -> bool:
        """Whether it only evaluates."""
        mode = self.flags.mode
        return mode == "eval" or (mode == "train" and self.flags.eval_names is not None)

    def placed(self, workdir: str) -> str:
        """Returns the run folder of that name, within `--bucket` if there is one."""
        if self.flags.bucket is None:
            return workdir
        return str(numbered_folder(self.flags.bucket, self.flags.prefix, workdir))

    def config(self, point: Mapping[str, Any] | None = None) -> konfig.ConfigDict:
        """Returns the config with every override applied, and a sweep point's last."""
        if self.flags.resume is None:
            cfg, overrides = load_config(self.flags.cfg), self.overrides | dict(point or {})
            links.check_all_are_read(cfg, overrides)
            apply_overrides(cfg, overrides)
        else:
            cfg = stored_config(
                self.flags.resume,
                self.overrides,
                allow_imports=self.flags.allow_imports,
                accept_changes=self.flags.accept_changes,
            )
        if self.flags.allow_imports and "allow_imports" in (cfg.get("aux") or ()):
            apply_overrides(cfg, {"aux.allow_imports": True})
        if not cfg.workdir:
            raise UserError("The run folder has an empty name. Give --workdir one.")
        if not self.flags.sweep:  # A sweep names and places its own folder.
            cfg.workdir = self.placed(cfg.workdir)
        workdir = files.absolute(cfg.workdir)
        files.check_bucket(workdir)
        if workdir.exists() and not workdir.is_dir():
            raise UserError(f"The run folder {cfg.workdir} is a file. Choose another --workdir.")
        if self.flags.accept_changes:
            cfg.accept_changes = True
        if self.flags.wandb is not None:
            entity, _, project = self.flags.wandb.rpartition("/")
            writer = {"project": project, "entity": entity or None}
            cfg.writer = {"__qualname__": "diffuse.training:WandbWriter", **writer}
        # A test trains one step, even with --eval_names.
        if self.evaluates and "checkpointer" in cfg and not self.flags.is_test:
            cfg.checkpointer.create = False
            if self.flags.from_run:
                cfg.checkpointer.workdir = str(self.weights_folder(cfg))
        return cfg

    def eval_names(self, cfg: konfig.ConfigDict) -> list[str]:
        known = list(cfg.get("evals") or ())
        if self.flags.eval_names is None:
            return known
        names = [name.strip() for name in self.flags.eval_names.split(",")]
        for name in names:
            if name not in known:
                raise UserError(f"The config has no evaluator {name!r}. {suggest(name, known)}")
        return names

    def weights_folder(self, cfg: konfig.ConfigDict) -> epath.Path:
        return files.absolute(self.flags.from_run or cfg.workdir)

    def arguments(self, without: Collection[str] = ()) -> list[str]:
        """Returns the command's arguments, less the named flags and their values."""
        return [
            word
            for name, _, words in _split(self.flags.argv)
            if name not in without
            for word in words
        ]

    def command(self, without: Collection[str] = ()) -> list[str]:
        """Returns the command as the user would type it."""
        is_script = sys.argv[0].endswith("kd_main.py")
        program = ["python", sys.argv[0]] if is_script else ["diffuse", "train"]
        return program + self.arguments(without)

    def recorded_command(self) -> list[str]:
        """Returns the command for `run.json`. A pause, or a plain resume, is no other command."""
        is_plain_resume = self.flags.resume and self.overrides.keys() <= {"stop_after_steps"}
        earlier = record.read(files.absolute(self.flags.resume)) if is_plain_resume else None
        return (earlier or {}).get("command") or self.command(without=["stop_at"])

    def hint(self, *added: str, without: Collection[str] = ()) -> str:
        return shlex.join([*self.command(without), *added])


def numbered_folder(bucket: str, prefix: str, workdir: str) -> epath.Path:
    """Returns `bucket/prefix/NNN_<workdir>`. A name that is there already keeps its number."""
    if not bucket:
        raise UserError("--bucket is empty. Give a bucket's name, or a folder such as ./runs.")
    is_bare = "/" not in bucket and not bucket.startswith((".", "~"))
    parent = files.absolute(f"gs://{bucket}" if is_bare else bucket) / prefix.strip("/")
    if workdir.startswith(f"{parent}/"):  # As a sweep's points are.
        return files.absolute(workdir)
    if files.is_remote(workdir):
        raise UserError(f"With --bucket, --workdir is the run's name, and cannot be {workdir}.")
    name = os.path.normpath(workdir).removeprefix("runs/").strip("./~").replace("/", "_")
    if not name:
        raise UserError(f"With --bucket, --workdir is the run's name, and cannot be {workdir!r}.")
    files.check_bucket(parent)
    found = [m for n in files.names_in(parent) if (m := re.fullmatch(r"(\d{3,})_(.+)", n))]
    if known := [match[0] for match in found if match[2] == name]:
        return parent / known[0]
    return parent / f"{max((int(match[1]) for match in found), default=0) + 1:03d}_{name}"


def _check_resume(flags: argparse.Namespace) -> None:
    is_elsewhere = flags.workdir and files.absolute(flags.workdir) != files.absolute(flags.resume)
    given = {
        "cfg": flags.cfg,
        "workdir": is_elsewhere,
        "sweep": flags.sweep,
        "bucket": flags.bucket,
    }
    for name in filter(given.get, given):
        raise UserError(f"--resume takes its config and its folder from the run. Drop --{name}.")


def _split(arguments: list[str]) -> list[tuple[str, str | None, list[str]]]:
    """Returns each flag's name, its value, and the words that held them."""
    flags: list[tuple[str, str | None, list[str]]] = []
    for word in arguments:
        if word.startswith("--"):
            name, joined, value = word[2:].partition("=")
            flags.append((name, value if joined else None, [word]))
        elif flags and flags[-1][1] is None:
            flags[-1] = (flags[-1][0], word, [*flags[-1][2], word])
        else:
            raise UserError(f"{word!r} belongs to no flag. Write flags as --name=value.")
    return flags


def _sweep_config(text: str | None) -> dict[str, Any]:
    example = "'{\"aux.learning_rate\": 0.001}'"
    try:
        point = json.loads(text) if text else {}
    except ValueError as error:
        raise UserError(
            f"--sweep_config is not valid JSON ({error}). Quote it like {example}."
        ) from error
    if not isinstance(point, dict):
        raise UserError(f"--sweep_config must map fields to values, like {example}.")
    return point
