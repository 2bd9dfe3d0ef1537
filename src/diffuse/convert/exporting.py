"""`diffuse export --format=diffusers`."""

from etils import epath

from diffuse.convert import diffusers_export, to_pipeline
from diffuse.diffusion.schedulers import SchedulerDDIM, SchedulerDDPM
from diffuse.models import cards, folders
from diffuse.models.model import Model
from diffuse.utils import files
from diffuse.utils.trees import Json


def write_for_diffusers(model: Model, out: epath.PathLike) -> None:
    """Fills a new folder with diffusers' own classes if they fit, and else with our pipeline."""
    sampler = model.description.sampler
    # With any other solver, a stock pipeline would draw other pictures than the model does.
    is_their_solver = type(sampler.solver) in (SchedulerDDIM, SchedulerDDPM) and not sampler.clip
    with folders.filling(out) as partial:
        if is_their_solver and diffusers_export.misfit(model) is None:
            stock = diffusers_export.write(model, partial)
            card = cards.for_stock_pipeline(_shareable(model), model.params, stock.arguments)
        else:
            to_pipeline.write(model, partial)
            card = cards.for_own_pipeline(_shareable(model), model.params, model.description)
        files.write_text(partial / "README.md", card.text(files.absolute(out).name))


def _shareable(model: Model) -> Json:
    """Returns its `model.json`, without the paths of this machine."""
    record = model.description.to_json()
    for part in record["codec"], *record.get("conditions", ()):
        for key in part.keys() & {"source", "encoder"}:
            part[key] = "included" if files.absolute(part[key]).exists() else part[key]
    return record
