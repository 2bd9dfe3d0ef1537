"""What `diffuse score` does: compares two sets that the user names, or saves one's statistics."""

import contextlib
import dataclasses
import functools
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import Dataset, in_memory
from diffuse.data.classes import natural_order
from diffuse.errors import UserError, suggest
from diffuse.pretrained.features.extractors import Extractor
from diffuse.pretrained.features.siglip import DEFAULT, Siglip
from diffuse.scores import extraction, ngrams, requirements, scoring
from diffuse.scores.extraction import ImageStream, Side
from diffuse.scores.prompts import Pairs, check_images, first_captions, score_prompts
from diffuse.scores.reference import Reference, real_statistics
from diffuse.scores.sides import kind_of, open_sides
from diffuse.scores.statistics import Statistics, read_statistics
from diffuse.utils import files
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json

Examples: TypeAlias = epath.PathLike | in_memory.Data
_READING = (
    *("floats", "image_size", "channels", "label_column", "white", "all_images", "on_error"),
    *("variables", "columns", "length"),
)


def score(real: Examples, fake: Examples, **flags: Any) -> Json:
    """Returns the object that `diffuse score --json` prints.

    Args:
        real, fake: Each is a path or a name as in the command, an array, or any other data that
            `diffuse.train` takes.
        flags: The command's, such as `kind="points"` or `metrics=["fd", "kid"]`. `prompts` is a
            list of texts.
    """
    own = inspect.signature(compare).parameters.values()
    known = [*(flag.name for flag in own if flag.kind is flag.KEYWORD_ONLY), *_READING]
    for name in (name for name in flags if name not in known):
        raise UserError(f"score has no argument {name!r}. {suggest(name, known)}")
    with _as_path(real, "real", flags) as first, _as_path(fake, "fake", flags) as second:
        found = compare(first, second, **flags)
    assert found is not None
    for warning in found.warnings:
        warn(warning)
    return json.loads(json.dumps(found.to_json()))


@contextlib.contextmanager
def _as_path(side: Examples, name: str, flags: dict[str, Any]) -> Iterator[str]:
    """Errors in the block call data from memory by the name of its argument."""
    if isinstance(side, str | os.PathLike):
        yield os.fspath(side)
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if hasattr(side, "__array__") and getattr(side, "ndim", None) == 2:  # It may be features.
            rows: Any = np.ma.asarray(side)
            whole = rows.astype(float).filled(np.nan) if np.ma.is_masked(rows) else rows.data
            np.save(path := f"{folder}/{name}.npy", whole)
        else:
            size, floats = flags.get("image_size"), bool(flags.get("floats"))
            saved = in_memory.saved(side, epath.Path(folder, "data"), size, keeps_floats=floats)
            path = os.fspath(stack.enter_context(saved))
        try:
            yield path
        except UserError as error:
            raise type(error)(str(error).replace(path, f"`{name}`")) from None


def compare(
    real: str,
    fake: str | None = None,
    *,
    kind: kinds.Kind | str | None = None,
    metrics: Sequence[str] | str | None = None,
    features: str | None = None,
    k: int = 3,
    split: str = "train",
    real_count: int | None = None,
    fake_count: int | None = None,
    seed: int = 0,
    save: str | None = None,
    save_images: int | None = None,
    prompts: Sequence[str] | None = None,
    siglip: str | None = None,
    **options: Any,
) -> scoring.Comparison | None:
    """Takes the command's flags, with `options` for `open_sides`. Without `fake` it only saves."""
    kind = options["kind"] = kind_of(real, fake, kind)
    if isinstance(metrics, str):
        metrics = [name.strip().lower() for name in metrics.split(",")]
    metrics = kind.metrics if metrics is None else metrics
    requirements.check_request(metrics, k, scoring.METRICS)
    of_values = [name for name in metrics if name in scoring.OF_VALUES]
    of_features = [name for name in metrics if name in requirements.METRICS]
    of_prompts, needs_features = requirements.SIGLIP in metrics, bool(of_features or save)
    ngrams.check_suits(kind, [*metrics, *["--save"] * bool(save)])
    if fake is None and not save:
        raise UserError("Give the samples to score after REAL, or --save=FILE.npz.")
    if seed < 0:
        raise UserError(f"--seed must be 0 or more, not {seed}.")
    if not of_prompts and (prompts or siglip is not None):
        flag = "--prompts" if prompts else "--siglip"
        raise UserError(f"{flag} is for the siglip score. Add siglip to --metrics.")
    if features is not None and not (needs_features or of_values):
        raise UserError("siglip reads no --features. Choose its model with --siglip.")
    if features not in (None, kind.features):
        kinds.require_images(kind, f"--features={features}")
    _check_saving(save, save_images)

    if features is None:
        needs_bytes = of_prompts or (None if needs_features else False)
    else:
        needs_bytes = of_prompts or features.partition("@")[0] not in ("pixels", "values")
    reference, samples = open_sides(
        real, fake, split, needs_bytes=needs_bytes, extra_fields=("text",) * of_prompts, **options
    )
    _check_count("real", real_count, reference.images)
    _check_count("fake", fake_count, samples)
    reference = dataclasses.replace(reference, count=real_count, seed=seed)
    extractor = _extractor(features, reference.images, samples) if needs_features else None
    if save:
        _save(reference, extractor, save, save_images)
    if samples is None:
        return None

    if of_values:
        _check_classes(reference.images, samples)

    def stream() -> ImageStream | Statistics:
        if isinstance(samples, Statistics):
            return samples
        return ImageStream.of(samples, fake_count, seed)

    # Its checks come before the other scores' work.
    by_prompts = of_prompts and _prompt_scorer(reference, samples, fake_count, prompts, siglip)
    parts = scoring.score_examples(reference, stream, extractor, metrics, k)
    if by_prompts:
        found, notes = by_prompts(), {"split": reference.split}
        # `features` stays that of the other scores.
        notes |= {"siglip_features": str(found.provenance)} if of_features else {}
        parts.insert(0, dataclasses.replace(found, notes=notes))
    return functools.reduce(scoring.Comparison.joined, parts)


def _check_classes(real: Side, fake: Side) -> None:
    """`diffuse sample` takes every class in turn, however common each is in the data."""
    if not (isinstance(real, Dataset) and isinstance(fake, Dataset)):
        return
    if (names := real.info.class_names) and set(names) == set(fake.info.class_names):
        shares = []
        for side in real, fake:
            labels = side.read(range(len(side)), fields=["label"])["label"]
            counts = np.bincount(labels, minlength=len(names))
            shares.append(counts[np.argsort(side.info.class_names)] / len(side))
        chance = (len(names) * (1 / len(real) + 1 / len(fake))) ** 0.5 / 2
        if (moved := np.abs(shares[0] - shares[1]).sum() / 2) > max(chance, 0.05):
            warn(
                f"The classes' shares of the samples are {moved:.0%} off the data's, which the "
                "scores count. Sample with --labels in the data's proportions."
            )


def _check_count(name: str, count: int | None, side: Side | None) -> None:
    if count is not None and count < 1:
        raise UserError(f"--{name}_count must be positive, not {count}.")
    if count is not None and not (isinstance(side, Dataset) and count <= len(side)):
        raise UserError(f"--{name}_count={count} needs that many images in {name.upper()}.")


def _extractor(spec: str | None, real: Side, fake: Side | None) -> Extractor | None:
    sides = [real] if fake is None else [real, fake]
    saved = [side for side in sides if isinstance(side, Statistics)]
    kind = next((side.info.kind for side in sides if isinstance(side, Dataset)), kinds.Image())
    if spec is None:
        requirements.check_recorded(sides)
        if len(saved) == len(sides) and not any(side.images_file for side in saved):
            return None
        default = "pixels" if extraction.holds_floats(real) else "inception"
        recorded = (side.provenance.spec for side in saved if side.provenance)
        spec = kind.features or next(recorded, default)
    return extraction.fitted(extraction.open_features(spec), *sides)


def _check_saving(path: str | None, image_count: int | None) -> None:
    if image_count is not None and (not path or image_count < 1):
        raise UserError("--save_images takes a positive count, and goes with --save=FILE.npz.")
    if path and not path.endswith(".npz"):
        raise UserError(f"Statistics are saved as .npz. Try --save={path}.npz.")
    if path and files.absolute(path).exists() and read_statistics(path) is None:
        raise UserError(f"{path} exists and holds no statistics. Choose another name.")


def _save(
    reference: Reference, extractor: Extractor | None, path: str, image_count: int | None
) -> None:
    real, images = reference.images, None
    if image_count:
        if isinstance(real, Statistics):
            raise UserError(f"--save_images needs images, and {real.origin} holds statistics.")
        if real.info.floats:
            raise UserError("--save_images is for ADM's evaluator, of 8-bit images. Leave it out.")
        images = np.concatenate(list(ImageStream.of(real, image_count, reference.seed).batches))
        # ADM's evaluator reads only colour.
        images = images.repeat(3, axis=-1) if images.shape[-1] == 1 else images
    if isinstance(real, Dataset):
        assert extractor is not None
        real = real_statistics(real, extractor, reference.count, reference.seed)
        real = dataclasses.replace(real, split=reference.split)
    real.save(path, images)
    say(f"Saved the statistics to {path}.")


def _prompt_scorer(
    reference: Reference,
    fake: Side,
    count: int | None,
    prompts: Sequence[str] | None,
    siglip: str | None,
) -> Callable[[], scoring.Comparison]:
    """Refuses now whatever it can, and returns the slow part."""
    if isinstance(fake, Statistics):
        raise UserError(f"{fake.origin} holds no images, which siglip needs. Give the samples.")
    check_images(fake.info)
    captions = _repeated(prompts, fake) if prompts else first_captions(fake)
    samples = Pairs.of(fake, captions, count, reference.seed)
    if not samples.count:
        raise UserError(
            f"{fake.info.name} has no captions. Give the samples' prompts with --prompts=FILE, or "
            "as `diffuse sample` writes them: `texts` in a .npz, or NAME.txt beside each image."
        )
    real, pairs = reference.images, None
    if isinstance(real, Dataset) and "image" in real.info.fields:
        count = reference.count or samples.count
        pairs = Pairs.of(real, first_captions(real), count, reference.seed)
    network = Siglip(DEFAULT if siglip is None else siglip, "--siglip")
    return functools.partial(score_prompts, pairs, samples, network)


def _repeated(prompts: Sequence[str], fake: Dataset) -> list[str]:
    if fake.info.skipped:
        raise UserError(
            f"Some of {fake.info.name} was skipped, so the lines of --prompts would go to the "
            "wrong images. Put each prompt in NAME.txt beside its image."
        )
    if len(fake) % len(prompts):
        raise UserError(
            f"--prompts has {len(prompts):,} prompts, for {len(fake):,} samples. Give a line for "
            "each, or put each prompt in NAME.txt beside its image and leave out --prompts."
        )
    # A data set has 10.png before 2.png.
    places = {name: place for place, name in enumerate(natural_order(fake.names or ()))}
    rows = [places[name] for name in fake.names] if fake.names else range(len(fake))
    return [prompts[row % len(prompts)] for row in rows]
