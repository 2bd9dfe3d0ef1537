"""Finds the captions in a tree of files: in a table, or in a file beside each image."""

import dataclasses
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from diffuse.data import account, caption_store, captions, label_files, tables, threads
from diffuse.data.dataset import Captions, Query, Texts, digest
from diffuse.data.label_files import ImageFinder
from diffuse.data.tree import Tree, suffix
from diffuse.errors import UserError
from diffuse.progress import Progress

TEXT_SUFFIXES = ("txt", "caption")
_FILES_WORTH_REMEMBERING = 1000


def from_tables(
    texts: Mapping[str, str], images: Sequence[str], chosen: Sequence[str], query: Query
) -> Captions | None:
    """Returns the captions of the chosen images, if a table has a column of them."""
    keys, having, others = captions.keys(query), [], []
    for path, text in texts.items():
        if path.lower().endswith(".json") or not keys:
            continue
        prefix = posixpath.join(posixpath.dirname(path), "")
        may_have = query.caption_column or any(tables.may_have(text, key) for key in keys)
        if may_have and any(image.startswith(prefix) for image in chosen):
            finder = ImageFinder(posixpath.dirname(path), sorted(images))
            if table := tables.parse(text, path, finder.find, keys):
                if (column := table.first_column(keys)) is None:
                    others.append(table)
                else:
                    having.append((table, column, finder))
    if not having:
        if others and query.caption_column:
            raise others[0].lacks(query.caption_column)
        return None
    rows = {image: row for row, image in enumerate(chosen)}
    entries = (entry for found in having for entry in _entries(*found))
    found = caption_store.gather(((rows[at], own) for at, own in entries if at in rows), len(rows))
    origins = [f"{table.header[column]!r} in {table.path}" for table, column, _ in having]
    return dataclasses.replace(found, origin=account.some(origins, 2))


def _entries(table: tables.Table, column: int, finder: ImageFinder) -> Iterator[tuple[str, Texts]]:
    """Yields an image's path and its captions, for each row."""
    absent, first_absent = 0, ""
    values = _cells(table, column, finder) if table.delimiter else _json_values(table, column)
    for line, name, value in values:
        place = f"{table.path}, line {line}"
        if image := finder.one(name, place):
            try:
                yield image, captions.of_value(value)
            except ValueError as error:
                raise UserError(f"{place}: {error}. Give a caption, or a list of them.") from error
        elif posixpath.splitext(name)[1]:
            absent, first_absent = absent + 1, first_absent or name
    if absent:
        account.warn(
            f"{table.path} has captions for {account.counted(absent, 'missing image')}, such as "
            f"{first_absent!r}."
        )


def _json_values(table: tables.Table, column: int) -> Iterator[tuple[int, str, object]]:
    name_key, key = table.header[table.name_at], table.header[column]
    for line, record in tables.json_records(table.text, table.path):
        yield line, tables.json_cell(record.get(name_key)), record.get(key)


def _cells(table: tables.Table, column: int, finder: ImageFinder) -> Iterator[tuple[int, str, str]]:
    width, has_warned = max(n for n, head in enumerate(table.header, 1) if head), False
    for line, cells in table.rows():
        name, caption = cells[table.name_at], cells[column]
        if any(cells[len(table.header) :]) and finder.find(name):
            fault = f"{table.path}, line {line} has more cells than the header"
            if column != width - 1:
                raise UserError(f"{fault}. Quote those with commas.")
            caption = f"{table.delimiter} ".join(filter(None, cells[column:]))
            if not has_warned:
                account.warn(
                    f"{fault}, so its caption is read as {caption!r}. Quote such captions."
                )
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
class Sidecars:
    """Files that hold one image's captions each.

    Attributes:
        of_image: The file's index, by the image's.
        keys: What to look for, if the files are JSON objects.
    """

    tree: Tree
    of_image: dict[int, int]
    keys: tuple[str, ...] = ()

    def captions(self, images: Sequence[int], query: Query) -> Captions | None:
        files = [self.of_image.get(image) for image in images]
        if not (present := [file for file in files if file is not None]):
            return None
        doubts: dict[str, list[str]] = {}
        rows, messages = self._rows(files, query, doubts), _messages(doubts)
        if len(present) < _FILES_WORTH_REMEMBERING:
            found = caption_store.collect(rows)
        else:
            names = [file is not None and self.tree.paths[file] for file in files]
            key = digest(self.tree.stamp(present), names, self.keys, query.skip_errors)
            found = caption_store.remembered(key, rows)
            kept = caption_store.remembered((key, "doubts"), ((text,) for text in messages))
            messages = (text for (text,) in caption_store.each(kept))
        for message in messages:
            account.warn(message)
        return dataclasses.replace(found, origin=f".{suffix(self.tree.paths[present[0]])} files")

    def _rows(
        self, files: Sequence[int | None], query: Query, doubts: dict[str, list[str]]
    ) -> Iterator[Texts]:
        """Adds to `doubts` the paths that each concerns."""

        def read(file: int | None) -> Texts:
            if file is None:
                return ()
            try:
                data = self.tree.read(file, None)
                found = self._parse(label_files.to_text(data))
            except Exception as error:  # Damaged archives raise errors of almost every type.
                if not query.skip_errors:
                    raise UserError(
                        f"Cannot read the caption in {self.tree.paths[file]} of {query.name}: "
                        f"{error}. Save it again in UTF-8, or remove it."
                    ) from error
                doubts.setdefault("cannot be read", []).append(self.tree.paths[file])
                return ()
            if not label_files.is_unicode(data):
                doubts.setdefault(label_files.NOT_UNICODE, []).append(self.tree.paths[file])
            return found

        with Progress("Reading captions", len(files)) as progress:
            spans = threads.chunks(0, len(files), 256)
            groups = threads.ordered_map(lambda span: [read(files[n]) for n in span], spans)
            for done, texts in enumerate((texts for group in groups for texts in group), 1):
                yield texts
                progress.update(done)

    def _parse(self, text: str) -> Texts:
        if not self.keys:
            if "\0" in text.strip("\0"):
                raise ValueError("it is not plain text")
            return captions.of_value(re.split("[\r\n]+", text))
        record = json.loads(text)
        key = captions.find_key(record, self.keys) if isinstance(record, dict) else None
        return captions.of_value(key and record[key])


def _messages(doubts: Mapping[str, list[str]]) -> Iterator[str]:
    for doubt, paths in sorted(doubts.items()):
        yield f"{min(paths)!r}{f' (and {len(paths) - 1:,} more)' * (len(paths) > 1)} {doubt}."


def find_sidecars(
    tree: Tree, paths: Sequence[str], images: Sequence[int], others: Collection[int], query: Query
) -> Sidecars:
    """Text files are the captions, unless a key is named or there are none. Then JSON files are."""
    if not (keys := captions.keys(query)):
        return Sidecars(tree, {})
    if not query.caption_column and (texts := _match(tree, paths, images, others, TEXT_SUFFIXES)):
        return Sidecars(tree, texts)
    records = _match(tree, paths, images, others, ("json",))
    for file in list(records.values())[:20]:
        if any(f'"{key}"'.casefold().encode() in tree.read(file, None).lower() for key in keys):
            return Sidecars(tree, records, keys)
    return Sidecars(tree, {})


def _match(
    tree: Tree,
    paths: Sequence[str],
    images: Sequence[int],
    others: Collection[int],
    suffixes: Sequence[str],
) -> dict[int, int]:
    """Pairs images with files of the same name. Looser matches take only files that are left."""

    def stem(path: str) -> str:
        return posixpath.splitext(path)[0]

    def sample(path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(folder, name.partition(".")[0])

    exact: list[Callable[[str], str]] = [str, stem]
    found: dict[int, int] = {}
    for fold, forms in ((str, exact), (str.casefold, exact + [sample] * bool(tree.archives))):
        for ending in suffixes:
            free = sorted({i for i in others if suffix(paths[i]) == ending} - set(found.values()))
            by_name = {tree.within(i, fold(stem(paths[i]))): i for i in free}
            for image in (i for i in images if i not in found) if by_name else ():
                names = (tree.within(image, fold(form(paths[image]))) for form in forms)
                if (name := next((n for n in names if n in by_name), None)) is not None:
                    found[image] = by_name[name]
    return found
