"""A writer that also logs to Weights & Biases."""

import contextlib
import dataclasses
import importlib.util
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from diffuse import pixels
from diffuse.errors import RunFailure, UserError, how_to_install
from diffuse.training import hosts, hyperparameters
from diffuse.training.writer import Writer
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Json

FORMAT_VERSION = 1
# Kauldron gives each evaluator a copy of the writer, and all copies log to one run.
_OPEN: dict[epath.Path, Any] = {}


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class WandbWriter(Writer):
    """Logs scalars, pictures and hyper-parameters. W&B's own variables, such as `WANDB_MODE`, hold.

    Training and evaluation may go on at once, so each has its own W&B run.
    """

    project: str = "diffuse"
    entity: str | None = None

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("wandb"):
            raise UserError(f"To log to Weights & Biases, {how_to_install('wandb')}")

    @contextlib.contextmanager
    def session(self, config: Json | None, job: str) -> Iterator[None]:
        folder = files.absolute(self.workdir)
        with super().session(config, job), contextlib.ExitStack() as stack:
            hosts.on_first(lambda: self._open(folder, config, job, stack))
            yield

    def _show_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        super()._show_scalars(step, scalars)
        self._log(step, {f"{self.collection}/{name}": value for name, value in scalars.items()})

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        import wandb

        super().write_images(step, images)
        self._log(step, {name: wandb.Image(_picture(each)) for name, each in images.items()})

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if values and (run := _OPEN.get(files.absolute(self.workdir))):
            run.log({"step": step, **values})

    def _open(
        self,
        folder: epath.Path,
        config: Json | None,
        job: str,
        stack: contextlib.ExitStack,
    ) -> None:
        import wandb

        name = folder.name if job == "train" else f"{folder.name} ({job})"
        try:
            run = wandb.init(
                project=self.project,
                entity=self.entity,
                id=_run_id(folder / "wandb" / f"{job}.json"),
                name=name,
                job_type=job,
                config=hyperparameters.of(config or {}),
                dir=os.fspath(files.cache_dir("wandb") if files.is_remote(folder) else folder),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            kind = UserError if isinstance(error, wandb.errors.UsageError) else RunFailure
            raise kind(
                f"Weights & Biases did not start: {error}\nTo log without an account or a "
                "network, set WANDB_MODE=offline."
            ) from error
        _OPEN[folder] = stack.enter_context(run)
        stack.callback(_OPEN.pop, folder)
        # W&B's own counter may only rise, and neither resumed steps nor evaluations do.
        run.define_metric("*", step_metric="step")
        place = files.shortened(os.path.dirname(run.dir)) if run.offline else run.url
        say(f"W&B       {place}")


def _run_id(path: epath.Path) -> str:
    """It is kept in the run folder, so that a resumed or moved run goes on in the same place."""
    if not path.exists():
        files.write_json(path, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]})
    record = files.read_json(path)
    files.check_format_version(record, FORMAT_VERSION, path)
    return record["id"]


def _picture(images: Any) -> np.ndarray:
    """Kauldron's summaries are floats from 0 to 1."""
    images = np.asarray(images)
    if images.dtype != np.uint8:
        images = pixels.to_bytes(2 * images - 1)
    return images[0] if len(images) == 1 else pixels.grid(images)
