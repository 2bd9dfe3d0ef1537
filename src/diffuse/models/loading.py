"""`diffuse.load`, and a stored model as frozen weights: the base under adapters, or a teacher."""

import dataclasses
import functools
import os
import shlex

import jax
from etils import epath
from flax import traverse_util

from diffuse.errors import UserError
from diffuse.models import adapters, weights
from diffuse.models.description import ADAPTERS, FILENAME, Description, read_record
from diffuse.models.device_weights import read_only
from diffuse.models.locating import locate
from diffuse.models.model import Model
from diffuse.models.weight_transfer import shapes_of
from diffuse.runs import checkpoints, descriptions
from diffuse.utils import files
from diffuse.utils.trees import Json, Params


def load(
    source: epath.PathLike,
    *,
    step: int | None = None,
    ema: str | float | None = None,
    allow_imports: bool = False,
) -> Model:
    """Opens a run folder, an exported or imported model, or a Hugging Face repository.

    A run's adapters are merged with their base.

    Args:
        step: A run's checkpoint; by default the newest.
        ema: The name of a weight average, "none" for the weights as trained, or a relative
            length to rebuild from snapshots. By default, the run's first average.
        allow_imports: Lets `model.json` name classes from outside diffuse, and runs their code:
            the copy in the folder's `modules/`, or else what is installed.
    """
    folder = locate(source)
    description = Description.read(folder, step, allow_imports=allow_imports)
    params = weights.read(folder, step, ema)
    key = jax.random.key(0)
    if not (adapted := read_record(folder, step=step).get(ADAPTERS)):
        check_weights(params, jax.eval_shape(description.init_params, key), folder)
        return Model(description, read_only(params))
    base, source = _base_of(folder, step, adapted["base"], allow_imports), adapted["base"]["source"]
    layout_of = base.description, description, adapted["rank"], source
    check_weights(params, jax.eval_shape(lambda: adapters.initial(key, *layout_of)), folder)
    merged = adapters.merged(base, description, params, source)
    return dataclasses.replace(merged, params=read_only(merged.params))


def _base_of(run: epath.Path, step: int | None, then: Json, allow_imports: bool) -> Model:
    """Opens the model that a run's adapters were trained on, and no other."""
    try:
        if (folder := locate(then["source"], then.get("revision"))) == run:
            raise UserError("It names the run itself.")
        # A run that has trained on keeps the checkpoint, and an export holds no other.
        steps = checkpoints.checkpoint_steps(folder)
        saved_step = then["saved_step"] if then["saved_step"] in steps else max(steps, default=None)
        ema = then["ema"] if steps else None
        base = load(folder, step=saved_step, ema=ema, allow_imports=allow_imports)
    except UserError as error:
        cause = f"it cannot be opened. {error}"
    else:
        now = then | {"saved_step": saved_step, "sha256": adapters.sha256(base)}
        if now["sha256"] == then["sha256"]:
            return base
        cause = adapters.what_changed(then, now)
    shown = files.shortened(run)
    flags = [
        f"--resume={shown}",
        f"--stop_at={checkpoints.saved_step(run)}",
        "--cfg.aux.base=PLACE",
    ]
    flags += ["--allow_imports"] * allow_imports
    raise UserError(
        f"{shown} holds only adapters, and needs its base model, but {cause}\n"
        f"To say where the original is now, run `diffuse train {shlex.join(flags)}`, or write its "
        f"place as adapters.base.source in {files.shortened(descriptions.folder(run, step))}/"
        f"{FILENAME}."
    )


def check_weights(params: Params, expected: Params, folder: epath.Path) -> None:
    found, wanted = (
        {name: value.shape for name, value in traverse_util.flatten_dict(tree, sep=".").items()}
        for tree in (params, expected)
    )
    if differing := sorted(name for name in found | wanted if found.get(name) != wanted.get(name)):
        name = differing[0]
        raise UserError(
            f"The weights in {folder} do not fit its {FILENAME}: {name} has shape "
            f"{found.get(name)}, not {wanted.get(name)}. Restore the files that belong together."
        )


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """It has the arguments of `diffuse.load`, and a hub model's commit. It is read when needed."""

    source: str
    step: int | None = None
    ema: str | float | None = None
    allow_imports: bool = False
    revision: str | None = None

    @functools.cached_property
    def folder(self) -> epath.Path:
        try:
            return locate(self.source, self.revision)
        except UserError as error:
            raise UserError(
                f"{error} If the base model has moved, give its new place: --cfg.aux.base=PLACE."
            ) from None

    @functools.cached_property
    def description(self) -> Description:
        folder = self.folder
        try:
            return Description.read(folder, self._saved_step, allow_imports=self.allow_imports)
        except UserError as error:
            in_python = str(error).replace("(allow_imports=True", "(aux.allow_imports=True")
            raise UserError(in_python) from None

    @functools.cached_property
    def model(self) -> Model:
        options = {"ema": self.ema, "allow_imports": self.allow_imports}
        return load(self.folder, step=self._saved_step, **options)  # type: ignore[arg-type]

    def shapes(self) -> Params:
        return shapes_of(self.description)

    def read(self) -> Params:
        return self.model.params

    def record(self) -> Json:
        is_local = files.absolute(self.source) == self.folder
        source = os.fspath(self.folder) if is_local else self.source
        found = {"saved_step": self._saved_step, "sha256": self._sha256}
        found |= {} if is_local else {"revision": self.folder.name}
        return {"source": source, "step": self.step, "ema": self.ema, **found}

    @functools.cached_property
    def _saved_step(self) -> int | None:
        """A run may save again at any moment, so its newest step is looked up once."""
        newest = checkpoints.saved_step(self.folder) or None
        return newest and (self.step or newest)

    @functools.cached_property
    def _sha256(self) -> str:
        return adapters.sha256(self.model)
