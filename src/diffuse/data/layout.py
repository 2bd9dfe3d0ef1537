"""Finds the images, the split and the labels in a tree of files: a folder, a zip or tars."""

import dataclasses
import itertools
import posixpath
import unicodedata
from collections.abc import Callable, Sequence

from diffuse.data import (
    account,
    caption_files,
    classes,
    decoding,
    folder_names,
    label_files,
    sidecars,
    splits,
    storage,
    table_files,
)
from diffuse.data.classes import Label
from diffuse.data.dataset import Query, digest
from diffuse.data.survey import ImageFiles
from diffuse.data.tables import Table
from diffuse.data.tree import Marks, Tree, stem, suffix
from diffuse.errors import UserError
from diffuse.utils.progress import warn

# These come by the million beside images, so they are not opened to look for a misnamed one.
_SIDECAR_SUFFIXES = frozenset({"txt", "json", "cls", "xml", "caption", "npy", "npz"})
_MOST_STRAYS = 3


def find_images(
    tree: Tree, query: Query, training_classes: Sequence[str] | None = None
) -> ImageFiles:
    """Returns the images of the split that was asked for, in sorted path order.

    With `training_classes`, the training split is stored elsewhere, and the whole tree is this one.
    """
    paths = [_tidy(path) for path in tree.paths]
    visible = [i for i, path in enumerate(paths) if not is_hidden(path)]
    visible.sort(key=lambda i: paths[i].replace("/", "\0"))
    pictures = _pictures(tree, paths, visible, query)
    unread = set(visible) - set(pictures)
    found = sidecars.find(tree, paths, pictures, [i for i in visible if i in unread], query)
    images, tables = found.images, found.tables
    marks, used = label_files.from_sidecars(tree, paths, images, unread, query)
    stated = _stated_labels(tree, paths, images, unread, tables, marks, query)
    unread -= used | {i for i in unread if paths[i] in {table.path for table in tables}}

    groups, split_folders = {"train": images}, dict[str, list[str]]()
    lost: list[int] = []
    if training_classes is None:
        has_labels = stated.labels is not None
        groups, split_folders = folder_names.group_by_split(
            paths, images, query, has_labels=has_labels
        )
        unread |= set(images).difference(*groups.values())
        groups, lost = _divided(groups, paths, tables, marks, query)
    shown = {split: " + ".join(folders) for split, folders in split_folders.items()}
    members = set(images if training_classes is not None else splits.members(groups, query, shown))
    chosen = [i for i in images if i in members]
    training = splits.training(groups) or chosen
    if len(groups) == 1 and not query.account.split:  # As in an archive of `test/` alone.
        depth = folder_names.shared_depth([paths[i] for i in chosen])
        query.account.split = splits.named_in("/".join(paths[chosen[-1]].split("/")[:depth])) or ""

    def by_folder() -> Callable[[str], str | None]:
        folders = list(itertools.chain(*split_folders.values()))
        own = [paths[i] for i in training]
        return folder_names.class_of(own, folders, training_classes or (), query)

    label_of, is_by_folder = _label_reader(stated, paths, training, by_folder, query)
    training_labels: Sequence[Label | None] = training_classes or []
    if chosen != training:
        training_labels = list(map(label_of, training))
    rows, labels = chosen, list(map(label_of, chosen))
    if is_by_folder:
        rows, labels = _without_strays(rows, labels, paths, training_labels, query)
    labelled = classes.number_classes(
        labels, query, lambda n: paths[rows[n]], training_labels=training_labels
    )
    rows = [rows[n] for n in labelled.rows]
    captions, used = caption_files.find(tree, paths, tables, images, rows, unread | used, query)
    table_files.warn_of_the_rest(tables, has_labels=bool(labelled.class_names))
    if query.split in ("train", splits.ALL) or training_classes is not None:
        account.warn_of_unread_files((paths[i] for i in unread - used | found.unpaired), query.name)
    examples = ImageFiles(
        read=lambda index: tree.read(rows[index], None),
        name=lambda index: f"{tree.paths[rows[index]]} in {query.name}",
        labels=labelled.numbers,
        class_names=labelled.class_names,
        stamp="",
        left_out=[*labelled.left_out, *(splits.lacks_split(paths[i]) for i in lost)],
        captions=captions,
        paths=[paths[i] for i in rows],
    )
    return _with_partners(examples, tree, paths, rows, found, query)


def _with_partners(
    examples: ImageFiles,
    tree: Tree,
    paths: Sequence[str],
    rows: list[int],
    found: sidecars.Partners,
    query: Query,
) -> ImageFiles:
    def read(partner: int | str) -> bytes:
        if isinstance(partner, str):
            raise ValueError(partner)
        return tree.read(partner, None)

    masks = [found.masks.get(i, "there is no file of that name") for i in rows]
    masks = masks if any(i in found.masks for i in rows) else []
    sources = [found.sources[i] for i in rows] if found.sources else []
    used = [i for i in rows + masks + sources if isinstance(i, int)]
    gaps = [isinstance(i, str) and i for i in masks + sources]
    vectors, faults = None, dict[int, str]()
    if found.columns.vectors:
        vectors, faults = found.columns.vectors_of(
            [paths[i] for i in rows], len(query.vector_columns)
        )
    custom = {}
    for field in found.columns.custom:
        custom[field], lacking = found.columns.numbers_of(field, [paths[i] for i in rows])
        faults = lacking | faults
    return dataclasses.replace(
        examples,
        custom=custom,
        stamp=digest(tree.stamp(used), [paths[i] for i in used], gaps),
        read_mask=(lambda index: read(masks[index])) if masks else None,
        read_source=(lambda index: read(sources[index])) if sources else None,
        source_name=lambda index: "" if isinstance(i := sources[index], str) else tree.paths[i],
        vectors=vectors,
        faults=faults,
    )


def _pictures(tree: Tree, paths: Sequence[str], visible: list[int], query: Query) -> list[int]:
    if not query.is_image:
        if arrays := [i for i in visible if suffix(paths[i]) == "npy"]:
            return arrays
        query.require_images()
    pictures = [i for i in visible if _is_image(tree, i)]
    if not query.all_images and are_arrays([paths[i] for i in visible], len(pictures)):
        return [i for i in visible if suffix(paths[i]) == "npy"]
    if not pictures:
        raise UserError(
            f"{query.name} holds no images. Point at a folder or archive of JPEG, PNG, WebP, "
            "BMP, GIF, TIFF or .npy files."
        )
    return pictures


def are_arrays(paths: Sequence[str], picture_count: int) -> bool:
    """Whether each example is a `.npy`. A picture or two beside many of those are previews."""
    names = [stem(posixpath.basename(path)) for path in paths if suffix(path) == "npy"]
    whole_sets = {"images", "labels", "x", "y", "data"}
    is_whole_set = any(
        set(name.lower().split("_")) - splits.SPLIT_NAMES <= whole_sets for name in names
    )
    return len(names) > 1 and not is_whole_set and picture_count <= min(2, len(names) // 4)


def _divided(
    groups: dict[str, list[int]],
    paths: Sequence[str],
    tables: Sequence[Table],
    marks: dict[int, Marks],
    query: Query,
) -> tuple[dict[str, list[int]], list[int]]:
    """Honours the splits that tables and sidecars state or, failing those, that names show."""
    rows, in_tables = splits.training(groups), table_files.stated_splits(tables, query)
    meanings = splits.of_column("split", {split for _, split in marks.values()}) or {}
    stated = {i: meanings[split] for i, (_, split) in marks.items() if split}
    stated |= {i: in_tables[paths[i]] for i in rows if paths[i] in in_tables}
    groups, lost = splits.divided(groups, stated, query)
    if len(groups) > 1 or lost or query.split == splits.ALL:
        return groups, lost
    top = folder_names.shared_depth([paths[i] for i in rows])
    inner = [paths[i].split("/", top)[-1] for i in rows]
    if not any(named := splits.of_folders(inner)):
        named = splits.of_file_names(inner, query.name)
    if not any(named):
        return groups, lost
    return splits.by_names(dict(zip(rows, named, strict=True)), paths.__getitem__, query), []


@dataclasses.dataclass(frozen=True)
class _Stated:
    """Labels by image, if files state any. `are_standard` ones replace even folders that agree."""

    labels: dict[int, Label] | None = None
    are_standard: bool = True


def _stated_labels(
    tree: Tree,
    paths: Sequence[str],
    images: list[int],
    unread: set[int],
    tables: Sequence[Table],
    marks: dict[int, Marks],
    query: Query,
) -> _Stated:
    """Takes the `dataset.json` files that it reads out of `unread`."""
    if not query.reads_label_columns:
        return _Stated()

    def by_index(labels: dict[str, Label]) -> dict[int, Label]:
        return {i: labels[paths[i]] for i in images if paths[i] in labels}

    beside = {i: label for i, (label, _) in marks.items() if label is not None}
    query.account.found_label_column |= bool(beside)
    if beside and tree.archives:
        return _Stated(beside)
    standard = [table for table in tables if table_files.is_standard(table.path)]
    labels = label_files.from_tables(standard, query)
    for i in [i for i in unread if label_files.is_edm_file(paths[i]) and not query.label_name]:
        own = label_files.from_edm(tree.read(i, None), paths[i], [paths[i] for i in images])
        if own is not None:
            labels = (labels or {}) | own
            unread.remove(i)
    if labels is not None:
        return _Stated(by_index(labels))
    others = [table for table in tables if not table_files.is_standard(table.path)]
    beside = beside or by_index(label_files.from_tables(others, query) or {})
    if query.label_name and not beside and tables:
        raise tables[0].lacks(query.label_name)
    return _Stated(beside or None, are_standard=bool(query.label_name))


def _label_reader(
    stated: _Stated,
    paths: Sequence[str],
    training: list[int],
    by_folder: Callable[[], Callable[[str], str | None]],
    query: Query,
) -> tuple[Callable[[int], Label | None], bool]:
    """Returns the function from an image to its label, and whether folders alone decide that."""
    if query.label_column == "none":
        return lambda _: None, False
    if (labels := stated.labels) is None:
        query.account.found_label_column |= query.label_column == "folders"
        folder_of = by_folder()
        return lambda i: folder_of(paths[i]), True
    # Class folders that say the same have the better names: `cat` for a table's `0`.
    depth = folder_names.shared_depth([paths[i] for i in training])
    pairs = {(labels.get(i), folder_names.folder_at(paths[i], depth)) for i in training}
    names = dict(pairs)
    agree = len(pairs) == len(names) == len(set(names.values())) and None not in {
        *names,
        *names.values(),
    }
    if stated.are_standard or not agree:
        return labels.get, False
    return (
        lambda i: names.get(labels[i], labels[i]) if i in labels else _known(paths[i], names),
        False,
    )


def _known(path: str, names: dict[Label | None, str | None]) -> str | None:
    return next((name for name in path.split("/")[:-1] if name in names.values()), None)


def _without_strays(
    rows: list[int],
    labels: list[Label | None],
    paths: Sequence[str],
    training_labels: Sequence[Label | None],
    query: Query,
) -> tuple[list[int], list[Label | None]]:
    """Leaves out a cover picture beside the class folders. More than a few lack their labels."""
    names = set(labels)
    if len(names) == 1 and training_labels and names.isdisjoint(training_labels):
        return rows, [None] * len(rows)  # The one folder of a flat `val/` is no class.
    strays = [paths[i] for i, label in zip(rows, labels, strict=True) if label is None]
    if len(rows) > len(strays) >= len(rows) / 2:
        raise UserError(
            f"{query.name} has {len(strays)} images outside any subfolder, such as {strays[0]}, "
            f"and {len(rows) - len(strays)} inside. Put every image in a class folder, or none. "
            f"{classes.NO_LABELS}."
        )
    if not 0 < len(strays) <= _MOST_STRAYS or len(strays) == len(rows):
        return rows, labels
    warn(f"Left out {account.some(strays)}, outside the class folders.")
    kept = [n for n, label in enumerate(labels) if label is not None]
    return [rows[n] for n in kept], [labels[n] for n in kept]


def _tidy(path: str) -> str:
    # macOS stores accents apart from their letters, and nobody types them that way.
    path = unicodedata.normalize("NFC", path)
    if path.startswith(("./", "/")) or "//" in path or "/./" in path:
        return "/".join(part for part in path.split("/") if part not in ("", "."))
    return path


def is_hidden(path: str) -> bool:
    return any(storage.is_clutter(name) for name in path.split("/") if name not in (".", ".."))


def _is_image(tree: Tree, index: int) -> bool:
    ending = suffix(tree.paths[index])
    if ending in decoding.IMAGE_SUFFIXES or ending in _SIDECAR_SUFFIXES:
        return ending in decoding.IMAGE_SUFFIXES
    try:
        return decoding.has_image_signature(tree.read(index, decoding.SIGNATURE_BYTES))
    except Exception:  # Neither its name nor its bytes say that it is an image.
        return False
