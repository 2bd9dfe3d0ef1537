"""Starts training from a stored model: its weights, and an objective that fits it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from flax import traverse_util
from kauldron import kd, konfig
from kauldron.utils import config_util

from diffuse import diffusion, kinds
from diffuse.data.query import options_for
from diffuse.diffusion import Consistency, Objective
from diffuse.diffusion.objectives import BalancedWeight
from diffuse.errors import UserError, suggest
from diffuse.models import weight_transfer, weights
from diffuse.models.description import Description, OwnObjective
from diffuse.models.loading import StoredModel
from diffuse.models.weight_transfer import shapes_of
from diffuse.nn.protocol import traits_of
from diffuse.runs import checkpoints, modules
from diffuse.tasks import Generation
from diffuse.training.pipeline import Images
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Json

_OF_THE_DATA = ("source", "fingerprint")


def description_of(
    source: str, part: str, allow_imports: bool = False, instead: Any = None, **changes: Any
) -> Any:
    """Returns a part of a stored model, such as `network` or `sampler.grid`, for a config.

    Args:
        instead: Replaces the part, unless it is None.
        changes: Replace its fields, unless they are None.
    """
    if instead is not None:
        return instead
    if "._" in f".{part}":
        raise UserError(f"{part} is no part of a model. Give one such as sampler.grid.")
    description = StoredModel(source, allow_imports=allow_imports).description
    return _changed(functools.reduce(getattr, part.split("."), description), changes)


def objective_of(source: str, allow_imports: bool = False, **changes: Any) -> Objective:
    """Returns an objective that fits a stored model, with these fields replaced."""
    description = StoredModel(source, allow_imports=allow_imports).description
    return _changed(objective_for(description), changes)


def reading_of(source: str, part: str, allow_imports: bool = False, instead: Any = None) -> Any:
    """Returns the `image_size`, `length` or `normalise` that reads data as a model's examples.

    Grids of floats keep their own size, since resampling would change their spectrum. `sides` is
    the size even of those.
    """
    if instead is not None:
        return instead
    model = StoredModel(source, allow_imports=allow_imports).description
    if part == "image_size" and model.is_float and not isinstance(model.kind, kinds.Volume):
        return None
    return options_for(model.kind, model.image_shape)["image_size" if part == "sides" else part]


def data_of(
    source: str, instead: str | None = None, part: str = "source", allow_imports: bool = False
) -> Any:
    """Returns a field of `Images` as a run was trained with it, or the data's `fingerprint`.

    Args:
        instead: Other data, which has no fingerprint to meet. Only a run knows its own.
    """
    run = StoredModel(source).folder
    contents = checkpoints.newest_contents(run)
    if not (data := contents.get("data")) and instead is None:
        raise UserError(
            f"{source} is not a run, so it does not say what it was trained on. Give that data, "
            "with --cfg.aux.data=PATH."
        )
    if instead is not None and part in ("source", "fingerprint"):
        return instead if part == "source" else None
    if instead is not None and part in ("length", "normalise"):
        return reading_of(source, part, allow_imports)
    if not data:
        return vars(Images).get(part)
    if part == "transform":
        return _transform_of(run, (contents["config"] or {}).get("train_ds", {}), allow_imports)
    found = data["settings"] | data.get("kept", {}) | {key: data[key] for key in _OF_THE_DATA}
    return found.get(part, vars(Images).get(part))


def _transform_of(run: epath.Path, train_ds: Json, allow_imports: bool) -> Any:
    if (transform := train_ds.get("transform")) is None:
        return None
    if not allow_imports:
        raise UserError(
            f"{files.shortened(run)} was trained through a transform of its own. If you trust its "
            "code, pass --allow_imports. Or set train_ds.transform yourself, perhaps to None."
        )
    with modules.imported(modules.needed(modules.named_in(transform), modules.read(run))):
        return konfig.resolve(konfig.ConfigDict({"it": transform}))["it"]


def _changed(part: Any, changes: dict[str, Any]) -> Any:
    if not (given := {name: value for name, value in changes.items() if value is not None}):
        return part
    known = [field.name for field in dataclasses.fields(part)]
    for name in given.keys() - known:
        raise UserError(f"The base's {type(part).__name__} has no {name}. {suggest(name, known)}")
    return dataclasses.replace(part, **given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromModel(kd.ckpts.InitTransform, config_util.UpdateFromRootCfg):
    """Copies a model's network. Any resolution fits, since no weight depends on it.

    A class keeps its embedding if the model has one of that name. A new class starts from the
    model's null class, or else the mean of its classes. A new condition starts with no effect.

    Attributes:
        keep_conditions: Gives the task the model's conditions, besides its own.
    """

    source: str
    step: int | None = None
    ema: str | float | None = None
    allow_imports: bool = False
    keep_conditions: bool = False
    revision: str | None = None
    model: Generation = config_util.ROOT_CFG_REF.model
    workdir: epath.Path = config_util.ROOT_CFG_REF.workdir

    def with_conditions(self, task: Generation) -> Generation:
        if not self.keep_conditions:
            return task
        declared = task.declared_conditions()
        return task.clone(
            conditions=weight_transfer.conditions_with(self.base.description, declared)
        )

    def check(self) -> None:
        is_denoising = not isinstance(self.model.description.objective, Consistency)
        if is_denoising and not checkpoints.saved_step(self.workdir):
            self.base.description.refuse_if_distilled("fine-tuning it")

    def transform(self, state: kd.train.TrainState) -> kd.train.TrainState:
        base = self.base.model
        kept = weight_transfer.inherited(
            base.description, base.params, self.model.description, self.source
        )
        stored, fresh = map(traverse_util.flatten_dict, (kept, state.params[weights.NETWORK]))
        if new := [".".join(path) for path in fresh if path not in stored]:
            say(f"note: {len(new)} tensors are not in {self.source} and start anew, as {new[0]}.")
        stored = jax.device_get(stored)  # Each process has them whole.
        copied = {p: jax.device_put(stored.get(p, v), v.sharding) for p, v in fresh.items()}
        network = traverse_util.unflatten_dict(copied)
        return state.replace(params={**state.params, weights.NETWORK: network})

    @functools.cached_property
    def base(self) -> StoredModel:
        return StoredModel(self.source, self.step, self.ema, self.allow_imports, self.revision)


def objective_for(model: Description) -> diffusion.Objective:
    """Returns the one that trained it, or else one that fits its network and process."""
    own = model.objective
    # An alignment's projector is not stored, and new conditions may not be warped.
    while isinstance(own, diffusion.Aligned | diffusion.Augmented):
        own = own.objective
    if own is not None and not isinstance(own, OwnObjective | diffusion.Consistency):
        return own
    if not isinstance(model.process, diffusion.Process):
        raise UserError("The base's process needs its own objective. Set model.objective to that.")
    process, grid = model.process, model.sampler.grid
    if (traits := traits_of(model.network)).few_step:
        kind = diffusion.ImprovedMeanFlow if traits.takes_guidance else diffusion.MeanFlow
        return kind(diffusion.LogitNormalTimes(mean=0.4, deviation=1.2))
    if isinstance(process.path, diffusion.DiscretePath) and _learns_variance(model):
        return diffusion.Hybrid()
    if process.velocity_floor:  # JiT's loss.
        return diffusion.Denoising(
            diffusion.LogitNormalTimes(0.8, 0.8), weight=diffusion.VelocityWeight()
        )
    if isinstance(process.parameterization, diffusion.Noise | diffusion.Data):
        return diffusion.Denoising(diffusion.LogNormalNoise(0.5, 1.3), weight=BalancedWeight())
    if isinstance(process.path, diffusion.EDMPath):
        return diffusion.Denoising(diffusion.LogNormalNoise(-0.4, 1.2))
    shift = grid.shift if isinstance(grid, diffusion.UniformGrid) else 1.0
    return diffusion.Denoising(diffusion.LogitNormalTimes(deviation=1.4, shift=shift))


def _learns_variance(model: Description) -> bool:
    def variance(params: dict[str, jax.Array]) -> jax.Array | None:
        inputs = jnp.zeros((1, *model.shape)), jnp.zeros(1), model.blank_labels()
        return model.bind(params)(*inputs).variance

    return jax.eval_shape(variance, shapes_of(model)) is not None
