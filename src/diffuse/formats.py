"""Tables and NIfTI files of samples, as other programs open them."""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

SERIES_COLUMNS = ("sample", "step")


def write_csv(
    stream: IO[bytes],
    pairs: Iterable[tuple[np.ndarray, int]],
    channel_names: Sequence[str],
    class_names: Sequence[str],
) -> None:
    """Writes a row for each point, or for each step of each series. NaN is an empty cell."""
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    table = csv.writer(text, lineterminator="\n")
    for index, (example, label) in enumerate(pairs):
        is_series = example.ndim == 2
        if index == 0:
            names = list(channel_names) or [f"x{n}" for n in range(example.shape[-1])]
            own = [*SERIES_COLUMNS * is_series, "label"]
            *first, last = (name + "_" * (name in names) for name in own)
            table.writerow(map(_as_text, [*first, *names, *[last] * bool(class_names)]))
        named = [_as_text(class_names[label])] if class_names else []
        rows = np.atleast_2d(np.where(np.isnan(example), "", example.astype(str))).tolist()
        table.writerows([*[index, step] * is_series, *row, *named] for step, row in enumerate(rows))
    text.detach()


def _as_text(name: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula and not re.fullmatch(r"[+-][\d.]+", name) else name


def as_nifti(
    volume: np.ndarray, spacing: Sequence[float], description: bytes, note: bytes
) -> bytes:
    """Returns a `.nii.gz` whose axes are RAS+. Several channels make a fourth axis."""
    import nibabel

    affine = np.diag([*spacing, 1.0])
    image = nibabel.Nifti1Image(volume[..., 0] if volume.shape[-1] == 1 else volume, affine)
    image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", note))
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)
