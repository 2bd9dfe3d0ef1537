"""A stored model as frozen weights: the base under adapters, or a teacher."""

import dataclasses
import functools
import os

from etils import epath

from diffuse.errors import UserError
from diffuse.models import adapters, loading
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.models.weight_transfer import shapes_of
from diffuse.runs import checkpoints
from diffuse.utils import files
from diffuse.utils.trees import Json, Params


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
            return loading.locate(self.source, self.revision)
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
        return loading.load(self.folder, step=self._saved_step, **options)  # type: ignore[arg-type]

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
