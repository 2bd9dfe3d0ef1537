"""Cuts recordings into windows as they are read, and holds some out with no value shared."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from diffuse.data import messages
from diffuse.data.dataset import Dataset, Examples, Reader, digest, stratified
from diffuse.data.query import Query
from diffuse.data.recordings import Recording
from diffuse.errors import UserError
from diffuse.utils.progress import warn

STEP_FIELDS = frozenset({"image", "mask", "source"})
"""These have a row for each step. The others have one for each sequence."""
_SET_LENGTH = "aux.length (--length in a command)"
# Each window takes about 40 bytes in the order of an epoch.
_MOST_WINDOWS = 2**20
_SEQUENCES_TO_SPARE_ONE = 10


def cut(sequences: Dataset, recording: Recording, query: Query) -> Dataset:
    """Returns windows that do not overlap, from a reader whose `STEP_FIELDS` are read by step."""
    chosen = np.arange(len(sequences)) if sequences.rows is None else sequences.rows
    length = query.length or _only_length(np.diff(recording.sequences)[chosen], recording, query)
    recording, inner = dataclasses.replace(recording, length=length), sequences.reader
    starts = recording.windows()
    starts = starts[np.isin(recording.sequence_of(starts), chosen)]
    owners = np.searchsorted(chosen, recording.sequence_of(starts))
    _check_none_is_too_short(sequences, chosen, owners, recording, query)

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        steps = (rows[:, None] + np.arange(length)).ravel()
        found = inner.read(steps, [field for field in fields if field in STEP_FIELDS])
        batch = {k: v.reshape(len(rows), length, *v.shape[1:]) for k, v in found.items()}
        batch |= inner.read(recording.sequence_of(rows), [f for f in fields if f not in batch])
        return {field: batch[field] for field in fields}

    reader = Reader(int(recording.sequences[-1]), inner.fields, read, inner.decodes)
    change = digest("windows", length, recording.edges)
    windows = sequences.subset(owners).with_reader(reader, change)
    return dataclasses.replace(windows, rows=starts, recording=recording)


def _only_length(lengths: np.ndarray, recording: Recording, query: Query) -> int:
    if (len(recording.sequences) > 2 or recording.length > 1) and len(set(lengths.tolist())) == 1:
        return int(lengths[0])
    low, high = lengths.min(), lengths.max()
    what = f"one recording of {high:,}" if low == high else f"sequences of {low:,} to {high:,}"
    raise UserError(
        f"{query.name} holds {what} steps. Say how many make an example, with {_SET_LENGTH}."
    )


def _check_none_is_too_short(
    sequences: Dataset, chosen: np.ndarray, owners: np.ndarray, recording: Recording, query: Query
) -> None:
    if not len(short := np.setdiff1d(np.arange(len(chosen)), owners)):
        return
    first, stop = recording.sequences[chosen[short[0]] :][:2]
    edges = recording.edges
    runs = np.diff(edges[(first <= edges) & (edges <= stop)])
    name = query.name if len(chosen) == 1 else f"Sequence {chosen[short[0]]} of {query.name}"
    name = f"{sequences.names[short[0]]} in {query.name}" if sequences.names else name
    noun = "frame" if "height" in query.kind.axes else "step"
    problem = (
        f"{name} has {'at most ' * (len(runs) > 1)}{messages.counted(int(runs.max()), noun)}"
        f"{' between gaps in time' * (len(runs) > 1)}, and an example takes {recording.length:,}"
    )
    if not len(owners):
        raise UserError(f"{problem}. Lower {_SET_LENGTH}, or check that time is the first axis.")
    if not query.skip_errors:
        raise UserError(
            f"{problem}. Lower {_SET_LENGTH}, or leave out the {len(short):,} that are too short "
            f"with {messages.option('on_error', 'skip')}."
        )
    warn(f"Skipped {messages.counted(len(short), 'sequence')}. {problem}.")


def sliding(dataset: Dataset, stride: int | None = None) -> Dataset:
    """Returns windows `stride` steps apart, over the same steps. Other data stays as it is.

    By default that is 1, or more where there would be over a million.
    """
    if (recording := dataset.recording) is None or (recording.length == 1 and not stride):
        return dataset
    length, order = recording.length, np.argsort(dataset.starts, kind="stable")
    stride = stride or min(-(-len(dataset) * length // _MOST_WINDOWS), length)
    starts = recording.sliding(dataset.starts, stride)
    owners = order[np.searchsorted(dataset.starts[order], starts, "right") - 1]
    windows = dataset.subset(owners)
    info = dataclasses.replace(windows.stored, fingerprint=digest(windows.info.fingerprint, stride))
    return dataclasses.replace(windows, stored=info, rows=starts)


def held_out(dataset: Dataset, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples that train, and about `count` that do not: by sequence, or by time."""
    assert dataset.recording
    sequences = dataset.recording.sequence_of(dataset.starts)
    if len(present := np.unique(sequences)) < _SEQUENCES_TO_SPARE_ONE:
        return dataset.recording.held_out_ends(dataset.starts, count)
    spared = max(count * len(present) // len(dataset), 1)
    is_held_out = np.isin(sequences, present[stratified(spared, len(present))])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
