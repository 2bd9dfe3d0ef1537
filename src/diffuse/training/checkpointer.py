"""Saves Orbax checkpoints in the background, prunes them, and reads them onto any devices."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from kauldron import kd
from kauldron.checkpoints import checkpointer
from kauldron.utils import config_util

from diffuse import migrations
from diffuse.errors import RunFailure, UserError
from diffuse.models import weights
from diffuse.optim.averages import Average, PowerEMA
from diffuse.runs import checkpoints, metrics
from diffuse.training import hosts
from diffuse.training.divergence import diverged
from diffuse.training.step import AVERAGES
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

_SECONDS_FOR_A_SAVE = 30 * 60
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, ocp.metadata.ArrayMetadata)


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(checkpointer.BaseCheckpointer):
    """Unlike Kauldron's, it has checksums, and keeps the best by another process's score.

    Attributes:
        save_interval_steps: Updates between checkpoints. The last update is always saved.
        save_interval_minutes: Also saves when the last checkpoint is this old.
        save_on_steps: Also saves after these updates.
        max_to_keep: How many of the newest stay. `None` keeps all.
        keep_period: Those at multiples of this step stay too.
        keep_best: The best by this scalar stays too. An evaluator's name means its first scalar.
        best_mode: Whether the best is the `min` or the `max`.
        create: False in a process that only evaluates, which then cannot save.
    """

    workdir: epath.PathLike = config_util.ROOT_CFG_REF.workdir
    save_interval_steps: int = 1000
    save_interval_minutes: float | None = None
    save_on_steps: Sequence[int] | None = None
    max_to_keep: int | None = 3
    keep_period: int | None = None
    keep_best: str | None = None
    best_mode: str = "min"
    create: bool = True
    averages: Mapping[str, Average] = config_util.ROOT_CFG_REF.averages

    def __post_init__(self) -> None:
        if self.save_interval_steps < 1:
            raise UserError(
                f"Checkpoints are {self.save_interval_steps} steps apart. "
                "Set aux.checkpoint_every to at least 1."
            )
        for name in ("save_interval_minutes", "max_to_keep", "keep_period"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"checkpointer.{name} is {value}. It must be above 0, or None.")
        if self.best_mode not in ("min", "max"):
            raise UserError(f"checkpointer.best_mode is 'min' or 'max', not {self.best_mode!r}.")

    @property
    def run(self) -> epath.Path:
        return files.absolute(self.workdir)

    @property
    def all_steps(self) -> list[int]:
        return checkpoints.checkpoint_steps(self.run)

    @property
    def latest_step(self) -> int | None:
        return checkpoints.saved_step(self.run) or None

    @property
    def best_step(self) -> int | None:
        """The best of the kept checkpoints by `keep_best`, if any has that score."""
        if self.keep_best is None:
            return None
        return checkpoints.best_step(self.run, self.all_steps, self.keep_best, self.best_mode)

    def should_save(self, step: int) -> bool:
        is_due = step % self.save_interval_steps == 0 or step in (self.save_on_steps or ())
        return is_due and step > 0

    def maybe_save(self, state: kd.train.TrainState, *, step: int, force: bool = False) -> bool:
        return (force or self.should_save(step)) and self.save(state, step=step)

    def save(
        self,
        state: kd.train.TrainState,
        *,
        step: int,
        force: bool = False,
        metrics: object = None,
        notes: Json | None = None,
    ) -> bool:
        """Copies the state from the devices, and starts to write it. `notes` are JSON."""
        if not self.create:
            raise UserError("This checkpointer only reads. Set checkpointer.create=True to train.")
        self.wait_until_finished()
        contents = {"format_version": checkpoints.FORMAT_VERSION, "averages": list(self.averages)}
        items = ocp.args.Composite(
            default=ocp.args.StandardSave(state),
            contents=ocp.args.JsonSave(json.loads(json.dumps({**contents, **(notes or {})}))),
        )
        if not _is_finite(state):
            raise RunFailure(diverged(f"the weights are not finite at step {step}", "loss"))
        snapshots = {
            checkpoints.snapshot_path(self.run, step, average.length): _on_host(
                state.collections[AVERAGES][name][weights.NETWORK]
            )
            for name, average in self.averages.items()
            if isinstance(average, PowerEMA) and average.snapshots
        }
        with self._writing(step):
            self._orbax.save(checkpoints.unfinished_folder(self.run, step), args=items)
        thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._saves.append(thread.submit(self._finish, step, snapshots))
        thread.shutdown(wait=False)
        return True

    def restore(
        self,
        state: kd.train.TrainState,
        *,
        step: int = -1,
        noop_if_missing: bool = False,
        donate: bool = True,
    ) -> kd.train.TrainState:
        """Reads the parts of a checkpoint that `state` has. It may hold only shapes."""
        chosen = hosts.on_first(lambda: self.latest_step) if step == -1 else step
        if chosen is None and noop_if_missing:
            return state
        folder = hosts.on_first(lambda: weights.checked_checkpoint(self.run, chosen))
        return read_state(folder, state, donate=donate)

    def check_for_errors(self) -> None:
        """Raises the error of a save that has failed. It does not wait."""
        if self._saves and self._saves[0].done():
            self._saves.pop().result()

    def wait_until_finished(self) -> None:
        if self._saves:
            self._saves.pop().result()

    def close(self) -> None:
        self.wait_until_finished()

    @functools.cached_property
    def _saves(self) -> list[concurrent.futures.Future[None]]:
        """The save under way, if there is one."""
        return []

    @functools.cached_property
    def _orbax(self) -> ocp.AsyncCheckpointer:
        # Made in the background, a folder that fails is noticed only by a timeout.
        options = ocp.AsyncOptions(_SECONDS_FOR_A_SAVE, create_directories_asynchronously=False)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(async_options=options)
        )
        return ocp.AsyncCheckpointer(handler, async_options=options)

    def _finish(self, step: int, snapshots: Mapping[epath.Path, Params]) -> None:
        with self._writing(step):
            self._orbax.wait_until_finished()
            if hosts.is_first():
                # A resumed run makes neither again, so both come before the checkpoint counts.
                for path, params in snapshots.items():
                    weights.write_safetensors(path, params)
                metrics.publish(self.run)
                checkpoints.finish(self.run, step)
                self._remove_old()

    def _remove_old(self) -> None:
        """`ocp.CheckpointManager` would prune before our checksums make the new one count."""
        old = self.all_steps[: -self.max_to_keep] if self.max_to_keep else []
        # In this order, since a claim ends only after its score is written.
        kept = checkpoints.claimed_steps(self.run) if old else set()
        if old and self.keep_best:
            best = checkpoints.best_steps(self.run, self.all_steps, self.keep_best, self.best_mode)
            kept.update(best)
        for step in old:
            if step not in kept and not (self.keep_period and step % self.keep_period == 0):
                checkpoints.remove(self.run, step)

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            with files.writing(f"the checkpoint of step {step} to {self.run}", Exception):
                yield
        except RunFailure:
            if hosts.is_first():
                with contextlib.suppress(OSError):  # The next start tries again.
                    checkpoints.remove_unfinished(self.run)
            raise


def read_state(
    checkpoint: epath.Path, like: kd.train.TrainState, donate: bool = False
) -> kd.train.TrainState:
    """Reads the parts that `like` has. `donate` frees its arrays first."""
    check_fit(checkpoint, like)
    parts = _parts(like)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), parts
    )
    for leaf in jax.tree.leaves(parts) if donate else ():
        if isinstance(leaf, jax.Array):
            leaf.delete()
    arguments = ocp.args.PyTreeRestore(
        item=shapes,
        restore_args=ocp.checkpoint_utils.construct_restore_args(shapes),
        partial_restore=True,
    )
    with migrations.arrays_of(checkpoint) as tree:
        restored = ocp.PyTreeCheckpointer().restore(tree, args=arguments)
    return like.replace(**jax.tree.map(_zeros_if_absent, restored))


def check_fit(checkpoint: epath.Path, like: kd.train.TrainState) -> None:
    checkpoints.contents(checkpoint)
    with migrations.arrays_of(checkpoint) as tree:
        stored = _shapes(ocp.PyTreeCheckpointHandler().metadata(tree).tree)
    wanted = _shapes(_parts(like))
    # A network must use all its weights. An average or an optimiser's state may be left behind.
    for name in [*wanted, *(name for name in stored if name.startswith("params."))]:
        if stored.get(name) != wanted.get(name) and name not in migrations.STATE_ADDED_LATER:
            raise UserError(
                f"{checkpoint} does not fit this config: {name} is {stored.get(name, 'absent')} "
                f"there, and {wanted.get(name, 'absent')} here. A run keeps its network, optimiser "
                "and averages. To change them, start another --workdir, perhaps from this run's "
                "weights with configs/finetune.py."
            )


@jax.jit
def _is_finite(state: kd.train.TrainState) -> jax.Array:
    # An optimiser may rightly hold an infinity, such as the best loss so far.
    leaves = jax.tree.leaves((state.params, state.collections))
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def _on_host(tree: Params) -> Params:
    """On a CPU, `device_get` returns a view of the buffer that the next update overwrites."""
    return jax.tree.map(lambda x: x.copy(), jax.device_get(hosts.whole(tree)))


def _zeros_if_absent(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return leaf


def _parts(state: kd.train.TrainState) -> Params:
    return {name: part for name, part in vars(state).items() if jax.tree.leaves(part)}


def _shapes(tree: Params) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): tuple(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, _ARRAYS)
    }
