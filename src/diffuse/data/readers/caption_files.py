"""Finds the captions in a tree of files: in a table, or in a file beside each image."""

import dataclasses
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from diffuse.data import captions, messages, threads
from diffuse.data.dataset import Captions, Texts, digest, stratified
from diffuse.data.query import Query
from diffuse.data.readers import metadata
from diffuse.data.readers.file_tree import Tree
from diffuse.data.readers.metadata import Table
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError
from diffuse.utils.progress import Progress, warn

TEXT_SUFFIXES = ("txt", "caption")
_FILES_WORTH_CACHING = 1000
# Raise this when the same files would give other captions.
_READER_VERSION = 2


def find(
    tree: Tree,
    tables: Sequence[Table],
    images: Sequence[int],
    chosen: Sequence[int],
    others: Collection[int],
    query: Query,
) -> tuple[Captions | None, set[int]]:
    """Returns the captions of the chosen images, and the files beside images that hold captions."""
    if not (keys := captions.keys(query)):
        return None, set()
    sidecars, names = _find_sidecars(tree, images, others, query), tree.paths_of(chosen)
    having = [table for table in tables if table.first_column(keys) is not None]
    if query.caption_column and tables and not having and not sidecars.of_image:
        raise tables[0].lacks(query.caption_column)
    standard = [table for table in having if metadata.is_standard(table.path)]
    read = standard if standard or sidecars.of_image else having
    found = _from_tables(read, names, keys)
    used = {*sidecars.of_image.values(), *sidecars.records.values()}
    if found and found.counts.any():
        used.difference_update(map(sidecars.of_image.get, chosen))
        orphans = [name for table in read for name in table.absent()]
    else:
        found = sidecars.captions(chosen, query) or found
        ending = {suffix(tree.paths[i]) for i in sidecars.of_image.values()}
        folders = set(map(posixpath.dirname, names))
        unused = (path for path in tree.paths_of(set(others) - used) if suffix(path) in ending)
        nearby = (path for path in unused if posixpath.dirname(path) in folders)
        orphans = sorted(path for path in nearby if not messages.is_documentation(path))
    if found and orphans and not (found.counts.all() or query.skip_errors):
        raise UserError(
            f"In {query.name}, {names[found.counts.argmin()]} has no caption, and the caption for "
            f"{orphans[0]} has no image. Make their names match, or go on without such captions "
            f"with {messages.option('on_error', 'skip')}."
        )
    return found and dataclasses.replace(found, name=names.__getitem__), used


def _from_tables(
    having: Sequence[Table], chosen: Sequence[str], keys: Sequence[str]
) -> Captions | None:
    rows, origins = {image: row for row, image in enumerate(chosen)}, {}

    def entries() -> Iterator[tuple[int, Texts]]:
        for table in having:
            column = table.first_column(keys) or 0
            table.read.add(column)
            for image, texts in _entries(table, column):
                if image in rows:
                    origins[f"{table.keys[column]!r} in {table.path}"] = True
                    yield rows[image], texts

    found = captions.gather(entries(), len(rows)) if having else None
    return (
        dataclasses.replace(found, origin=messages.preview([*origins], 2))
        if found and origins
        else None
    )


def _entries(table: Table, column: int) -> Iterator[tuple[str, Texts]]:
    """Yields an image's path and its captions, for each row."""
    for line, name, value in (_cells if table.delimiter else _json_values)(table, column):
        place = f"{table.path}, line {line}"
        if image := table.finder.one(name, place):
            try:
                yield image, captions.of_value(value)
            except ValueError as error:
                raise UserError(f"{place}: {error}. Give a caption, or a list of them.") from error


def _json_values(table: Table, column: int) -> Iterator[tuple[int, str, object]]:
    name_key, key = table.keys[table.name_at], table.keys[column]
    for line, record in metadata.json_records(table.text, table.path):
        yield line, metadata.json_cell(record.get(name_key)), record.get(key)


def _cells(table: Table, column: int) -> Iterator[tuple[int, str, object]]:
    finder = table.finder
    width, has_warned = max(n for n, head in enumerate(table.header, 1) if head), False
    for line, cells in table.rows():
        name, caption = cells[table.name_at], cells[column]
        if any(cells[len(table.header) :]) and finder.find(name):
            fault = f"{table.path}, line {line} has more cells than the header"
            if column != width - 1:
                raise UserError(f"{fault}. Quote those with commas.")
            caption = f"{table.delimiter} ".join(filter(None, cells[column:]))
            if not has_warned:
                warn(f"{fault}, so its caption is read as {caption!r}. Quote such captions.")
                has_warned = True
        for later in re.split("[\r\n]+", caption)[1:]:
            other = "".join(later.split(table.delimiter)[table.name_at :][:1])
            if table.delimiter in later and suffix(other) and finder.find(other):
                raise UserError(
                    f"In {table.path}, the caption of {name} runs on into the row of {other}. "
                    "Close its quote, and double any quote inside it."
                )
        yield line, name, caption


@dataclasses.dataclass(frozen=True)
class _Sidecars:
    """Files that hold one image's captions each.

    Attributes:
        of_image: The file's index, by the image's.
        records: The same for JSON files that hold captions. They may be those files.
        keys: What to look for in those.
    """

    tree: Tree
    of_image: dict[int, int]
    records: dict[int, int]
    keys: tuple[str, ...]

    def captions(self, images: Sequence[int], query: Query) -> Captions | None:
        present = [self.of_image[i] for i in images if i in self.of_image]
        if not present:
            return None
        rows = self._rows(images, query)
        if len(present) < _FILES_WORTH_CACHING:
            found = captions.collect(rows)
        else:
            names = [i in self.of_image and self.tree.paths[self.of_image[i]] for i in images]
            stamp = self.tree.stamp([*present, *self.records.values()])
            key = digest(_READER_VERSION, stamp, names, self.keys, query.skip_errors)
            found = captions.cached(key, rows)
        return dataclasses.replace(found, origin=f".{suffix(self.tree.paths[present[0]])} files")

    def _rows(self, images: Sequence[int], query: Query) -> Iterator[Texts]:
        def read(image: int) -> Texts:
            try:
                return self._parse(image) if image in self.of_image else ()
            except Exception as error:  # Damaged archives raise errors of almost every type.
                if query.skip_errors:  # The image is then named as having no caption.
                    return ()
                raise UserError(
                    f"Cannot read the caption in {self.tree.paths[self.of_image[image]]} of "
                    f"{query.name}: {str(error).rstrip('.')}."
                ) from error

        with Progress("Reading captions", len(images)) as progress:
            spans = threads.chunks(0, len(images), 256)
            groups = threads.ordered_map(lambda span: [read(images[n]) for n in span], spans)
            for done, texts in enumerate((texts for group in groups for texts in group), 1):
                yield texts
                progress.update(done)

    def _parse(self, image: int) -> Texts:
        file, record = self.of_image[image], self.records.get(image)
        if file == record:
            return self._in_record(file)
        if "\0" in (text := self._text(file)).strip("\0"):
            raise ValueError("it is not plain text. Save it as UTF-8")
        lines = captions.of_value(re.split("[\r\n]+", text))
        if len(lines) > 1 and record is not None:
            # img2dataset writes one caption to both files, with any line breaks that it has.
            whole = self._in_record(record)
            if [caption.split() for caption in whole] == [captions.clean(text).split()]:
                return whole
        return lines

    def _in_record(self, file: int) -> Texts:
        record = json.loads(self._text(file))
        key = captions.find_key(record, self.keys) if isinstance(record, dict) else None
        return captions.of_value(key and record[key])

    def _text(self, file: int) -> str:
        return metadata.decode(self.tree.read(file, None), "it")


def _find_sidecars(
    tree: Tree, images: Sequence[int], others: Collection[int], query: Query
) -> _Sidecars:
    """Text files are the captions, unless a key is named or there are none. Then JSON files are."""
    keys, records = captions.keys(query), _match(tree, images, others, ("json",))
    listed = list(records.values())
    sample = (
        tree.read(listed[n], None).lower() for n in stratified(min(len(listed), 20), len(listed))
    )
    if not any(f'"{key}"'.casefold().encode() in data for data in sample for key in keys):
        records = {}
    are_texts = query.caption_column in (None, "txt")
    texts = _match(tree, images, others, TEXT_SUFFIXES) if are_texts else {}
    return _Sidecars(tree, texts or records, records, keys)


def _match(
    tree: Tree,
    images: Sequence[int],
    others: Collection[int],
    suffixes: Sequence[str],
) -> dict[int, int]:
    """Pairs images with files of the same name. Looser matches take only files that are left."""

    def sample(path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(folder, name.partition(".")[0])

    exact: list[Callable[[str], str]] = [str, stem]
    found: dict[int, int] = {}
    for fold, forms in ((str, exact), (str.casefold, exact + [sample] * bool(tree.archives))):
        for ending in suffixes:
            free = sorted(
                {i for i in others if suffix(tree.paths[i]) == ending} - set(found.values())
            )
            by_name = {tree.within(i, fold(stem(tree.paths[i]))): i for i in free}
            for image in (i for i in images if i not in found) if by_name else ():
                names = (tree.within(image, fold(form(tree.paths[image]))) for form in forms)
                if (name := next((n for n in names if n in by_name), None)) is not None:
                    found[image] = by_name[name]
    return found
