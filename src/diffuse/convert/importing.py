"""`diffuse import`: reads another project's checkpoint or pipeline, and writes it as a model."""

import dataclasses
import math
import os
import re
from typing import Any

from etils import epath

from diffuse.convert import diffusers_pipelines, papers, rae_decoder
from diffuse.diffusion.codecs import Undecoded
from diffuse.errors import UserError, suggest
from diffuse.models import cards, export
from diffuse.models.autoencoders import open_codec
from diffuse.tasks import Reconstruction
from diffuse.utils import files
from diffuse.utils.progress import say

_DECODER = "rae_decoder"
_CHECKPOINT = re.compile(r".*\.(pt|pth|bin|ckpt|pkl|npz|safetensors)")
_MANY_STEPS = 100
_OF_A_PIPELINE = {"scaling_factor"}
_OF_A_DECODER = {"weights", "num_heads", "statistics", "encoder"}
_OF_A_CHECKPOINT = {"weights", "num_heads", "statistics", "num_classes", "codec"} | {
    field.name for field in dataclasses.fields(papers.Settings)
}


def import_model(
    source: epath.PathLike, out: epath.PathLike, *, format: str | None = None, **flags: Any
) -> None:
    """Writes a new folder that `diffuse.load` opens.

    Args:
        source: A checkpoint file, or a diffusers pipeline's folder or hub name.
        format: The code that trained it, such as "dit". By default, what the file shows.
        flags: The other flags of `diffuse import`, such as `num_heads=4`.
    """
    known = _OF_A_PIPELINE | _OF_A_DECODER | _OF_A_CHECKPOINT
    for name in sorted(flags.keys() - known):
        raise UserError(f"An import has no argument {name!r}. {suggest(name, known)}")
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in flags.items()
        if value is not None
    }
    source = os.fspath(source)
    files.check_unused(out)
    if files.absolute(out) in map(files.absolute, filter(None, (source, given.get("codec")))):
        raise UserError(f"A folder {out} would hide the model of that name. Choose another OUT.")
    if _is_pipeline(source, format):
        if others := given.keys() - _OF_A_PIPELINE | ({"format"} if format else set()):
            raise UserError(
                f"A diffusers pipeline states its settings, so leave out --{min(others)}."
            )
        _import_pipeline(source, out, **given)
    elif format == _DECODER:
        if others := given.keys() - _OF_A_DECODER:
            raise UserError(f"--{min(others)} is not for a decoder. Leave it out.")
        _import_decoder(source, out, **given)
    elif "encoder" in given:
        raise UserError(f"--encoder is for --format={_DECODER}. Leave it out.")
    elif "scaling_factor" in given:
        raise UserError("--scaling_factor is for a diffusers pipeline. Leave it out.")
    else:
        _import_checkpoint(source, out, format, **given)


def _is_pipeline(source: str, format: str | None) -> bool:
    """Takes a folder for a pipeline, and what may be a hub name, unless a format is given."""
    path = files.absolute(source)
    if format is not None:
        return path.is_dir() and (path / "model_index.json").exists()
    return path.is_dir() or not (path.exists() or _CHECKPOINT.fullmatch(source))


def _import_pipeline(source: str, out: epath.PathLike, scaling_factor: float | None = None) -> None:
    if scaling_factor is not None and not 0 < scaling_factor < math.inf:
        raise UserError(f"The scaling factor must be a number above 0, not {scaling_factor}.")
    model = diffusers_pipelines.import_pipeline(source, scaling_factor)
    export.write(model, out, {}, imported=True)
    description, steps = model.description, model.description.sampler.steps
    say(
        f"Wrote {out}: a {type(description.network).__name__} for "
        f"{'×'.join(map(str, description.image_shape))} images, with "
        f"{len(description.class_names) or 'no'} classes. It samples as its pipeline does, in "
        f"{steps} steps." + " --solver=ddim --steps=20 is quicker." * (steps > _MANY_STEPS)
    )


def _import_checkpoint(
    source: str, out: epath.PathLike, format: str | None, codec: str | None = None, **given: Any
) -> None:
    opened = None if codec is None else open_codec(codec)
    model = papers.import_checkpoint(source, format, codec=opened, **given)
    export.write(model, out, {}, imported=True)
    network, shape = model.description.network, "×".join(map(str, model.description.shape))
    say(
        f"Wrote {out}: {network.depth} blocks of width {network.width}, {network.heads} "
        f"heads, patch {network.patch}, {network.num_classes} classes, {shape} inputs."
    )
    if model.description.codec == Undecoded():
        say(
            "It has no decoder, so it samples only its latents, to a .npy file. For images, "
            "import it with its autoencoder, or RAE's imported decoder, as --codec."
        )


def _import_decoder(
    source: str,
    out: epath.PathLike,
    statistics: str | None = None,
    num_heads: int | tuple[int, ...] = (),
    **given: Any,
) -> None:
    heads = (num_heads,) if isinstance(num_heads, int) else num_heads
    if not statistics or len(heads) > 1:
        raise UserError(
            "A decoder needs the statistics of its latents, as --statistics=stat.pt, and at most "
            "one number as --num_heads."
        )
    description, tree = rae_decoder.import_decoder(
        source, statistics, num_heads=heads[0] if heads else None, **given
    )
    record = description.to_json()
    card = Reconstruction.card(record, tree)._replace(advice=cards.IMPORTED_ADVICE)
    with files.filling(out) as partial:
        export.store(partial, record, tree, card.text(files.absolute(out).name), {})
    tokens, images = ("×".join(map(str, record[key])) for key in ("token_shape", "image_shape"))
    say(f"Wrote {out}: it decodes {tokens} tokens to {images} images. Give it as --codec.")
