"""Kauldron's checkpointer, writing checkpoints that can be read without Kauldron."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from kauldron import kd
from kauldron.utils import config_util

from diffuse import files
from diffuse.errors import RunFailure, UserError
from diffuse.models import weights
from diffuse.optim.averages import PowerEMA
from diffuse.runs import layout
from diffuse.training.pipeline import Batches
from diffuse.training.step import AVERAGES

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Contents(kd.ckpts.items.CheckpointItem):
    """The format version, and the averages' names with the default one first."""

    averages: tuple[str, ...]

    def __kd_ocp_handlers__(self) -> ocp.CheckpointHandler:
        return ocp.JsonCheckpointHandler()

    def __kd_ocp_save_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonSave({"format_version": FORMAT_VERSION, "averages": self.averages})

    def __kd_ocp_restore_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonRestore()

    def __kd_ocp_restore_post__(self, value: Any) -> Self:
        files.check_format_version(value, FORMAT_VERSION, "The checkpoint")
        return type(self)(tuple(value["averages"]))


class _Items(NamedTuple):
    train_state: Any
    timer: Any
    contents: _Contents


class _Checkpoint(_Items, kd.ckpts.items.TopLevelCheckpointItem):
    DEFAULT_ITEM = "train_state"


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(kd.ckpts.Checkpointer):
    """Saves every `save_interval_steps` updates, in the background, and keeps `max_to_keep`."""

    averages: Mapping[str, Any] = config_util.ROOT_CFG_REF.averages

    def __post_init__(self) -> None:
        if self.save_interval_steps < 1:
            raise UserError(
                f"Checkpoints are {self.save_interval_steps} steps apart. "
                "Set aux.checkpoint_every to at least 1."
            )

    @property
    def run(self) -> epath.Path:
        return files.absolute(self.workdir)

    def should_save(self, step: int) -> bool:
        is_due = step % self.save_interval_steps == 0 or step in (self.save_on_steps or ())
        return is_due and step > (self.latest_step or 0)

    def save(self, state: Any, *, step: int, force: bool = False, metrics: Any = None) -> bool:
        """Saves a (train state, timer, batches) triple."""
        train_state, timer, _ = state
        with jax.transfer_guard("allow"):
            if not _is_finite(train_state.params):
                raise RunFailure(diverged(step))
            self._save_snapshots(train_state, step)
        saved = _Checkpoint(train_state, timer, _Contents(tuple(self.averages)))
        return super().save(saved, step=step, force=True, metrics=metrics)

    def restore(self, state: Any, *, step: int = -1, **options: Any) -> Any:
        """Restores such a triple, or a train state alone."""
        if isinstance(state, kd.train.TrainState):
            return self.read(state, self.latest_step if step == -1 else step)
        train_state, timer, batches = state
        wanted = _Checkpoint(train_state, timer, _Contents(()))
        train_state, timer, _ = super().restore(wanted, step=step, **options)
        if isinstance(batches, Batches):
            batches.seek(int(train_state.step))
        return type(state)(train_state, timer, batches)

    def read(self, like: kd.train.TrainState, step: int | None) -> kd.train.TrainState:
        """Reads the parts of a checkpoint that `like` has. It may hold only shapes."""
        if step is None:
            raise UserError(f"{self.run} has no checkpoint yet. Train it first.")
        parts = {name: part for name, part in vars(like).items() if jax.tree.leaves(part)}
        arguments = ocp.args.PyTreeRestore(
            item=parts,
            restore_args=ocp.checkpoint_utils.construct_restore_args(parts),
            partial_restore=True,
        )
        folder = layout.checkpoint_folder(self.run, step) / "default"
        return like.replace(**ocp.PyTreeCheckpointer().restore(folder, args=arguments))

    def _save_snapshots(self, state: kd.train.TrainState, step: int) -> None:
        for name, average in self.averages.items():
            if isinstance(average, PowerEMA) and average.snapshots:
                path = layout.snapshot_path(self.run, step, average.length)
                weights.write_safetensors(path, state.collections[AVERAGES][name][weights.NETWORK])


def _is_finite(params: Any) -> bool:
    return all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


def diverged(step: int) -> str:
    return (
        f"Training diverged: values are not finite at step {step}. Earlier checkpoints are kept. "
        "Lower aux.learning_rate, or clip the gradients."
    )
