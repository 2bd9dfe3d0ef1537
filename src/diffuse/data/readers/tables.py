"""The columns of CSV and Parquet files, as points or as the channels of series."""

import contextlib
import dataclasses
import datetime
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from diffuse.data import classes, messages, ranges, recordings, splits, storage
from diffuse.data.dataset import Dataset
from diffuse.data.query import Query
from diffuse.data.readers import arrays, label_files, npy
from diffuse.data.readers.csv_text import TextTable
from diffuse.data.readers.metadata import word
from diffuse.data.readers.numeric_columns import is_missing
from diffuse.errors import UserError, first_line, suggest

SUFFIXES = (".csv", ".tsv", ".parquet")
_ROW_NUMBERS = re.compile(r"|unnamed0|indexlevel0|index|row(id|names?)?|id")
_TIME = re.compile(
    r"t|step|date(time)?|(elapsed)?time(stamp|step)?([mnu]?s|sec|min|h|(second|minute|hour|day)s|utc)?"
)
_SEQUENCE = re.compile(r"(sample|sequence|series|subject|unique|item)(id)?|id")
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%m-%Y", "%d/%m/%y", "%m/%d/%y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_EPOCH = datetime.datetime(1970, 1, 1)


class ParquetTable:
    """Has what a `TextTable` has."""

    def __init__(self, path: epath.Path, name: str) -> None:
        import pyarrow as pa  # It is slow to import.
        import pyarrow.parquet as pq

        self.name, types = name, pa.types
        with self._refusing():
            self._file = pq.ParquetFile(storage.local_copy(path))
            fields = list(self._file.schema_arrow)
            first = self._file.iter_batches(1000, use_threads=False)
            head = [_ParquetBlock(name, batch, 0) for batch in itertools.islice(first, 1)]
        self.header = [field.name for field in fields]
        tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
        self.numeric = [n for n, field in enumerate(fields) if any(t(field.type) for t in tests)]
        self.head = [head[0].texts(n) if head else [] for n in range(len(fields))]

    def blocks(self) -> Iterator["_ParquetBlock"]:
        with self._refusing():
            for n, batch in enumerate(self._file.iter_batches(2**14, use_threads=False)):
                yield _ParquetBlock(self.name, batch, n * 2**14)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {self.name}: {first_line(error).rstrip('.')}. Copy it again."
            ) from error


@dataclasses.dataclass(frozen=True)
class _ParquetBlock:
    name: str
    batch: Any
    first: int

    def place(self, row: int) -> str:
        return f"{self.name}, row {self.first + row + 1}"

    def texts(self, column: int) -> list[str]:
        return ["" if cell is None else str(cell) for cell in self.batch[column].to_pylist()]

    def numbers(self, column: int) -> np.ndarray:
        return self.batch[column].cast("float64", safe=False).to_numpy(zero_copy_only=False)


Table = TextTable | ParquetTable


class _Columns:
    """Which column of a table is what."""

    def __init__(self, table: Table, query: Query) -> None:
        self._table, self._free = table, set(range(len(table.header)))
        named = query.columns or query.kind.channel_names
        self.values = [self._named(name, "columns") for name in named]
        self.numbers = {
            field: [self._named(name, "vector_columns") for name in names]
            for field, names in query.numeric_columns.items()
            if field == "vector" or word(field) in map(word, table.header)
        }
        self.label = self._label(query)
        self.split = self._first(lambda n: splits.of_column(table.header[n], table.head[n]))
        self.time = self.sequence = None
        if query.has_time:
            self.time, self.sequence = self._like(_TIME), self._like(_SEQUENCE)
            if self.sequence is not None and len(set(first := table.head[self.sequence])) == len(
                first
            ):
                self.time, self.sequence = self.sequence if self.time is None else self.time, None
        if not named:
            numeric = (n for n in table.numeric if n in self._free)
            self.values = [n for n in numeric if not _ROW_NUMBERS.fullmatch(word(table.header[n]))]
        if not self.values:
            raise UserError(f"{table.name} has no other column of numbers. Name some in columns.")
        for n in itertools.chain(self.values, *self.numbers.values()):
            if n not in table.numeric and not all(map(is_missing, table.head[n])):
                example = next(cell for cell in table.head[n] if not is_missing(cell))
                raise UserError(
                    f"The column {table.header[n]!r} of {table.name} holds text, such as "
                    f"{example!r}. Leave it out of columns. For classes, name it in label_column."
                )
        self.names = tuple(table.header[n] for n in self.values)
        self.unread = [table.header[n] for n in sorted(self._free - set(self.values))]

    def _label(self, query: Query) -> int | None:
        if query.label_name:
            return self._named(query.label_name, "label_column")
        table = self._table
        for name in classes.COLUMNS if query.reads_label_columns else ():
            found = [n for n in sorted(self._free) if word(table.header[n]) == name]
            if found and not any(map(label_files.FRACTION.fullmatch, table.head[found[0]])):
                return self._first(found.__contains__)
        return None

    def _named(self, name: str, setting: str) -> int:
        header = self._table.header
        for spell in (str, word):
            found = [n for n, head in enumerate(header) if spell(head) == spell(name)]
            if len(found) > 1:
                raise UserError(f"{self._table.name} has two columns like {name!r}. Rename one.")
            if found:
                self._free.discard(found[0])
                return found[0]
        raise UserError(
            f"{self._table.name} has no column {name!r}. {suggest(name, header)} Set "
            f"{messages.option(setting, '…')}."
        )

    def _like(self, pattern: re.Pattern[str]) -> int | None:
        return self._first(lambda n: pattern.fullmatch(word(self._table.header[n])))

    def _first(self, fits: Callable[[int], object]) -> int | None:
        column = next(filter(fits, sorted(self._free)), None)
        self._free -= {column}
        return column


def open_files(folder: epath.Path, names: Sequence[str], query: Query) -> Dataset:
    """The numbers go to a scratch file, since neither format has random access to rows."""
    if len(query.kind.axes) != 1 + query.has_time:
        raise UserError(
            f"{query.name} is a table, whose rows are points or the steps of a series. Use "
            "--cfg=points or --cfg=series (--kind in a command). If it lists images, give the "
            "folder that holds it."
        )
    if len(groups := splits.group_shards(names)) > 1:
        names, training = splits.members(groups, query), splits.training(groups)
        inner = dataclasses.replace(query, split="train")
    else:
        training, inner = [], query
    found = _Collected(inner, folder)
    values = npy.spilled(found.read(classes.natural_order(names)))
    if values is None:
        raise UserError(f"{query.name} has no row with a value in it. Check the columns.")
    entries, recording = found.entries()
    if "labels" in entries and training and training != names:  # For the same class numbers.
        known = _Collected(inner, folder)
        for _ in known.read(classes.natural_order(training)):
            pass
        entries["class_names"] = known.entries()[0]["class_names"]
        entries["labels"] = _renumbered(entries["labels"], found, entries["class_names"], query)
    hint = " To take classes from one, set label_column." * ("labels" not in entries)
    messages.warn_unread("column", [] if query.columns else found.unread, query.name, hint)
    query.report.used.add("columns")
    inner = dataclasses.replace(inner, label_column=None, columns=())
    are_numbered = all(name == f"x{n}" for n, name in enumerate(found.names))
    dataset = arrays.to_dataset(
        {"images": values, **entries},
        folder / names[0],
        inner.fitted(channel_names=None if are_numbered else found.names),
        recording=recording,
        stamp=storage.stamp(folder / name for name in names) + repr((found.names, query.has_time)),
    )
    query.report.found_label_column = "labels" in entries
    return dataset


def _renumbered(labels: np.ndarray, found: "_Collected", known: np.ndarray, query: Query) -> Any:
    own, names = found.entries()[0]["class_names"].tolist(), known.tolist()
    for name in sorted(set(own) - set(names)):
        raise UserError(
            f"{query.name} holds out the class {name!r}, which training lacks. Move it."
        )
    return np.array([*map(names.index, own), -1])[labels]


class _Collected:
    """Reads tables, and keeps what they say of each row besides its values."""

    def __init__(self, query: Query, folder: epath.Path) -> None:
        self._query, self._folder = query, folder
        self._parts: dict[str, list[np.ndarray]] = {}
        self._codes: dict[str, dict[Any, int]] = {"labels": {}, "split": {}, "sequence": {}}
        self.names: tuple[str, ...] = ()
        self.unread: list[str] = []

    def read(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        query = self._query
        folders = [os.path.basename(os.path.dirname(name)) for name in names]
        are_classes = all(folders) and len(set(folders)) > 1 and query.label_column != "none"
        for name, folder in zip(names, folders, strict=True):
            path, shown = self._folder / name, f"{name} in {query.name}"
            shown = query.name if query.name.endswith(name) else shown
            table: Table = (
                ParquetTable(path, shown)
                if storage.suffix(name) == "parquet"
                else TextTable(path, shown, query.columns or query.kind.channel_names)
            )
            columns = _Columns(
                table, dataclasses.replace(query, columns=self.names or query.columns)
            )
            self.names, self.unread = (
                self.names or columns.names,
                list(filter(None, columns.unread)),
            )
            if columns.split is None:
                splits.require_train(query)
            yield from self._read_table(table, columns, folder if are_classes else None)

    def _read_table(
        self, table: Table, columns: _Columns, label: str | None
    ) -> Iterator[np.ndarray]:
        clock = None if columns.time is None else _clock(table, columns.time)
        split = columns.split
        for block in table.blocks():
            values = np.stack([block.numbers(n) for n in columns.values], axis=1)
            for row, n in np.argwhere(~ranges.are_finite(values) & ~np.isnan(values))[:1]:
                raise UserError(
                    f"{block.place(row)}: {columns.names[n]} is {values[row, n]:g}, which float32 "
                    "cannot hold. Write NA for a missing value."
                )
            found = {f: np.stack([*map(block.numbers, ns)], 1) for f, ns in columns.numbers.items()}
            if columns.label is not None:
                found["labels"] = self._coded("labels", block.texts(columns.label))
            elif label:
                found["labels"] = self._coded("labels", [label] * len(values))
            if split is not None:
                meant = splits.of_column(
                    table.header[split], [*table.head[split], *block.texts(split)]
                )
                found["split"] = self._coded(
                    "split", [(meant or {}).get(c, c) for c in block.texts(split)]
                )
            if self._query.has_time:
                ids = (
                    [""] * len(values)
                    if columns.sequence is None
                    else block.texts(columns.sequence)
                )
                found["sequence"] = self._coded("sequence", [(table.name, cell) for cell in ids])
                found |= {"time": clock(block)} if clock else {}
            # A step with no values still takes its time.
            kept = ~np.isnan(values).all(axis=1) | self._query.has_time
            for key, column in found.items():
                self._parts.setdefault(key, []).append(column[kept])
            self._parts.setdefault("", []).append(np.empty((kept.sum(), 0)))
            yield values[kept].astype(np.float32)

    def _coded(self, key: str, cells: Sequence[Any]) -> np.ndarray:
        codes = self._codes[key]
        return np.array([codes.setdefault(cell, len(codes)) for cell in cells], np.int32)

    def entries(self) -> tuple[dict[str, Any], recordings.Recording | None]:
        """Returns the arrays of a `.npz`, with a row for each point or each sequence."""
        found, name = (
            {key: np.concatenate(parts) for key, parts in self._parts.items()},
            self._query.name,
        )
        count, recording = len(found.pop("")), None
        for key in (key for key, column in found.items() if len(column) != count):
            raise UserError(f"Only some tables of {name} have a {key} column. Give all the same.")
        if "labels" in found:
            texts = label_files.unified(
                list(self._codes["labels"]),
                np.bincount(found["labels"], minlength=len(self._codes["labels"])),
            )
            present = [texts[n] for n in np.unique(found["labels"])]
            names = classes.natural_order(filter(None, present))
            numbers = {text: number for number, text in enumerate(names)}
            found["labels"] = np.array([numbers.get(text, -1) for text in texts])[found["labels"]]
        if self._query.has_time:
            ids, times = found.pop("sequence"), found.pop("time", None)
            if (np.diff(ids) < 0).any():
                raise UserError(
                    f"The sequences of {name} are mixed. Sort its rows by sequence, then time."
                )
            marks = [ids, *(found[key] for key in ("labels", "split") if key in found)]
            firsts = np.union1d(0, np.concatenate([np.flatnonzero(np.diff(m)) + 1 for m in marks]))
            with arrays.refusing(name):
                gaps = np.arange(0) if times is None else recordings.gaps_in(times, firsts)
            recording = recordings.Recording(np.append(firsts, count), gaps, times=times)
            found = {key: column[firsts] for key, column in found.items()}
        if "split" in found:
            found["split"] = np.array(list(self._codes["split"]))[found["split"]]
        if "labels" in found:
            found["class_names"] = np.array(names, str)
        found |= {
            field: found[field][:, 0] for field in self._query.custom_fields if field in found
        }
        return {"vectors" if key == "vector" else key: v for key, v in found.items()}, recording


def _clock(table: Table, column: int) -> Callable[[Any], np.ndarray]:
    """Returns what reads a block's times. Of two orders of day and month, the steadier is meant."""
    if column in table.numeric and not any(cell.count(".") > 1 for cell in table.head[column]):
        return lambda block: block.numbers(column)

    def seconds(cell: str, form: str) -> float:
        if is_missing(cell):
            return np.nan
        date = (
            datetime.datetime.strptime(cell, form)
            if form
            else datetime.datetime.fromisoformat(cell)
        )
        return date.timestamp() if date.tzinfo else (date - _EPOCH).total_seconds()

    def gap_count(form: str) -> float:
        try:
            times = np.array([seconds(cell, form) for cell in table.head[column]])
        except ValueError:
            return np.inf
        steps = np.abs(np.diff(times))
        return float(np.count_nonzero(steps > 1.5 * np.median(steps))) if len(steps) else 0

    forms = [(day + clock).strip() for day in ("", *_DAYS) for clock in _CLOCKS]
    form = min(forms, key=gap_count) if gap_count("") == np.inf else ""

    def read(block: Any) -> np.ndarray:
        times = np.empty(len(cells := block.texts(column)))
        for row, cell in enumerate(cells):
            try:
                times[row] = seconds(cell, form)
            except ValueError:
                raise UserError(
                    f"{block.place(row)}: {table.header[column]} is {cell!r}. Write times as "
                    "numbers, or as in 2024-03-31 13:45:00."
                ) from None
        return times

    return read
