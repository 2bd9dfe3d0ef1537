"""What counts as a caption, wherever it is stored, and what stands in for a missing one."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from diffuse.data import account, tables
from diffuse.data.dataset import Captions, Dataset, Query, Texts, digest
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import warn

KEYS = ("caption", "text", "captions", "texts", "txt")
"""The usual names of a column or array of captions. Where there are several, the first is read."""
# Half of an emoji is what is left where scraped text was cut at a fixed length.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def keys(query: Query) -> tuple[str, ...]:
    """Returns the names that captions are looked for under."""
    if "text" not in query.extra_fields:
        return ()
    return (query.caption_column,) if query.caption_column else KEYS


def find_key(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Returns the first that is wanted: as written, or else in another letter case."""
    exact = {name: name for name in present}
    folded = {name.strip().casefold(): name for name in exact}
    found = (exact.get(name) or folded.get(name.casefold()) for name in wanted)
    return next(filter(None, found), None)


def of_value(value: object) -> Texts:
    """Returns the different captions in a text or a list of them. Blank ones are left out."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    items = value if isinstance(value, list | tuple) else [value]
    if items is value and any(isinstance(item, int) for item in items):
        raise ValueError("it holds a list of numbers, such as token ids, in place of text")
    return tuple(dict.fromkeys(filter(None, map(_text, items))))


def _text(value: object) -> str:
    if not isinstance(value, str):
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if not isinstance(value, bytes | int | float):
            raise ValueError(f"it holds a {type(value).__name__} in place of text")
        value = files.decode_text(value, "it") if isinstance(value, bytes) else str(value)
    text = tables.clean(value).replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", _LONE_SURROGATE.sub("", text))


def check_template(template: object) -> None:
    if not isinstance(template, str) or not template.strip() or re.search("{[^{}]+}", template):
        raise UserError(
            f"The caption template is {template!r}. Give text with {{}} where the class name "
            "goes, as in 'a photo of {}'."
        )


def completed(dataset: Dataset, own: Captions | None, template: str | None) -> Dataset:
    """Gives a data set its captions, fills the gaps from the template, and warns of the rest."""
    if own is not None and not own.counts.any():
        warn(f"The captions of {dataset.info.name} are all empty.")
        own = None
    if template is not None:
        own = _with_template(dataset, own, template)
    if own is not None and len(missing := np.flatnonzero(own.counts == 0)):
        names = account.some([own.name(row) for row in missing[:4].tolist()], 3)
        warn(
            f"{len(missing):,} of the {len(dataset):,} images of {dataset.info.name} "
            f"{'has' if len(missing) == 1 else 'have'} no caption ({names}). The empty caption "
            "stands in, unless caption_template is set."
        )
    return dataset.with_captions(own)


def _with_template(dataset: Dataset, own: Captions | None, template: str) -> Captions:
    info = dataset.info
    if own is None:
        own = Captions(lambda rows: [()] * len(rows), np.zeros(len(dataset), np.int32), "")
    if own.counts.all():
        warn(f"Each image of {info.name} has a caption, so caption_template is not used.")
        return own
    if "{}" in template and not info.class_names:
        raise UserError(
            f"{info.name} has no classes to put in the caption template {template!r}. Sort its "
            "images into class folders, or leave out the {} to give all the same caption."
        )
    if "{}" not in template and len(info.class_names) > 1:
        warn("The caption template has no {}, so all classes get the same caption.")
    made = [of_value(template.replace("{}", name)) for name in info.class_names or [""]]

    def read(rows: np.ndarray) -> list[Texts]:
        found = own.read(rows)
        gaps = np.flatnonzero(own.counts[rows] == 0)
        labels = dataset.read(rows[gaps], fields=["label"])["label"]
        for place, label in zip(gaps.tolist(), labels.tolist(), strict=True):
            found[place] = made[label]
        return found

    filled = f"the template for {np.count_nonzero(own.counts == 0):,}"
    return dataclasses.replace(
        own,
        read=read,
        counts=np.maximum(own.counts, 1),
        fingerprint=digest(own.fingerprint, made),
        origin=f"{own.origin or 'the data'}, and {filled}" if own.counts.any() else "the template",
    )


def summary(captions: Captions) -> str:
    missing = int(np.count_nonzero(captions.counts == 0))
    encoders = sorted({store.encoder for store in captions.token_stores})
    return (
        account.counted(int(captions.counts.sum()), "caption")
        + (f" from {captions.origin}" if captions.origin else "")
        + (f" ({account.counted(missing, 'image')} without)" if missing else "")
        + (f", encoded by {account.some(encoders)}" if encoders else "")
    )
