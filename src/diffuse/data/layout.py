"""Finds the images, the split and the labels in a tree of files: a folder, a zip or tars."""

import collections
import dataclasses
import itertools
import posixpath
import unicodedata
from collections.abc import Sequence

import numpy as np

from diffuse.data import (
    account,
    caption_files,
    captions,
    classes,
    decoding,
    label_files,
    partners,
    splits,
    storage,
)
from diffuse.data.classes import Label
from diffuse.data.dataset import Captions, Query, digest
from diffuse.data.survey import ImageFiles
from diffuse.data.tree import Tree, suffix
from diffuse.errors import UserError

# These come by the million beside images, so they are not opened to look for a misnamed one.
_SIDECAR_SUFFIXES = frozenset({"txt", "json", "cls", "xml", "caption", "npy", "npz"})


def find_images(tree: Tree, query: Query, training_labels: Sequence[Label] = ()) -> ImageFiles:
    """Returns the images of the split that was asked for, in sorted path order."""
    paths = [_tidy(path) for path in tree.paths]
    visible = [i for i, path in enumerate(paths) if not is_hidden(path)]
    visible.sort(key=lambda i: paths[i].replace("/", "\0"))
    images = [i for i in visible if _is_image(tree, i)]
    if not images:
        raise UserError(
            f"{query.name} holds no images. Point at a folder or archive of JPEG, PNG, WebP, "
            "BMP, GIF or TIFF files."
        )
    table_rows = {paths[i]: i for i in visible if label_files.is_label_file(paths[i])}
    unread = set(visible) - set(images) - set(table_rows.values())
    caption_keys = captions.keys(query)
    texts = label_files.read_texts(
        table_rows, lambda i: tree.read(i, None), has_captions=bool(caption_keys)
    )
    pictures = {paths[i]: i for i in images} if texts else {}
    beside = partners.beside_images("masks", paths, images)
    beside.check_names(paths)
    mask_of, images = beside.of_image, [i for i in images if i not in beside.files]
    sources_beside = partners.beside_images("sources", paths, images)
    images = [i for i in images if i not in sources_beside.files]
    columns = partners.read_columns(texts, [paths[i] for i in images], pictures, query)
    # In a sequence, each frame is an example and also the source of the next.
    listed = set(columns.sources.values())
    images = [i for i in images if i not in listed or paths[i] in columns.sources]
    source_of = _sources(paths, images, sources_beside, columns, query)
    groups, split_folders = _group_by_split(paths, images)
    shown = {split: " + ".join(folders) for split, folders in split_folders.items()}
    chosen = splits.choose(groups, query, shown)
    training = splits.find(groups, "train", query.name)
    found, unread = _captions(tree, paths, texts, images, groups[chosen], unread, query)
    if query.split == "train":
        unread |= beside.files.difference(mask_of.values())
        if source_of:
            unread |= sources_beside.files.difference(source_of.values())
        unread |= set(images).difference(*groups.values())
        account.warn_of_unread_files((paths[i] for i in unread), query.name)
        splits.warn_of_held_out((paths[i] for i in groups[chosen]), query.name)
    _warn_of_masks([paths[i] for i in groups[chosen]], query.name)

    reserved = (*partners.source_heads(query), *query.vector_columns)
    tables = label_files.read_all(texts, [paths[i] for i in images], reserved, caption_keys)
    depth = _shared_depth([paths[i] for i in groups[training]])
    if len(groups) == 1 and not query.account.split:  # As in an archive of `test/` alone.
        query.account.split = splits.named_in("/".join(paths[images[-1]].split("/")[:depth])) or ""
    # Where `trainA` and `trainB` are the classes, `testA` must be one of them.
    renamed = {
        name: splits.without_split(name) for name in itertools.chain(*split_folders.values())
    }

    def labels_of(rows: list[int]) -> list[Label | None]:
        if tree.labels:
            return [tree.labels.get(i) for i in rows]
        if tables is not None:
            return [tables.get(paths[i]) for i in rows]
        folders = (_folder_at(paths[i], depth) for i in rows)
        return [folder and renamed.get(folder, folder) for folder in folders]

    rows, labels = groups[chosen], labels_of(groups[chosen])
    if chosen != training:
        training_labels = [label for label in labels_of(groups[training]) if label is not None]
    missing = [paths[i] for i, label in zip(rows, labels, strict=True) if label is None]
    left_out = []
    if len(missing) == len(rows):
        numbers, class_names = classes.unlabelled(len(rows))
        if tables or training_labels:
            account.warn(f"The {chosen} split of {query.name} has no labels, though another has.")
    else:
        if tables is not None or tree.labels:
            left_out = [f"{path} has no label, though other images do." for path in missing]
        elif missing:
            _report_strays(missing, len(rows), query.name)
        rows = [i for i, label in zip(rows, labels, strict=True) if label is not None]
        given = [label for label in labels if label is not None]
        numbers, class_names = classes.number_classes(
            given, query.name, training_labels=training_labels
        )
    if found and len(rows) < len(groups[chosen]):
        found = found.subset(np.flatnonzero(np.isin(groups[chosen], rows)))
    masks = [mask_of[i] for i in rows if i in mask_of]

    def read_mask(index: int) -> bytes:
        if rows[index] not in mask_of:
            raise ValueError("`masks/` has no file of that name")
        return tree.read(mask_of[rows[index]], None)

    sources = [source_of[i] for i in rows] if source_of else []

    def read_source(index: int) -> bytes:
        if isinstance(source := sources[index], str):
            raise ValueError(source)
        return tree.read(source, None)

    used = rows + masks + [i for i in sources if isinstance(i, int)]
    vectors, faults = None, dict[int, str]()
    if columns.vectors:
        vectors, faults = columns.vectors_of([paths[i] for i in rows], len(query.vector_columns))
    return ImageFiles(
        read=lambda index: tree.read(rows[index], None),
        name=lambda index: f"{tree.paths[rows[index]]} in {query.name}",
        labels=numbers,
        class_names=class_names,
        stamp=digest(
            tree.stamp(used), [paths[i] for i in used], [isinstance(i, str) and i for i in sources]
        ),
        left_out=left_out,
        read_mask=read_mask if masks else None,
        read_source=read_source if sources else None,
        source_name=lambda index: "" if isinstance(i := sources[index], str) else tree.paths[i],
        vectors=vectors,
        faults=faults,
        captions=found,
        paths=[paths[i] for i in rows],
    )


def _captions(
    tree: Tree,
    paths: Sequence[str],
    texts: dict[str, str],
    images: list[int],
    chosen: list[int],
    unread: set[int],
    query: Query,
) -> tuple[Captions | None, set[int]]:
    """Returns the captions of the chosen images, and the files that are still unread."""
    if "text" not in query.extra_fields:
        return None, unread
    sidecars = caption_files.find_sidecars(tree, paths, images, unread, query)
    # WebDataset's JSON files are in the tree for their captions, and may have given labels.
    unread = {i for i in unread if not (i in tree.labels and suffix(paths[i]) == "json")}
    used = set(sidecars.of_image.values())
    names = [paths[i] for i in images], [paths[i] for i in chosen]
    found = caption_files.from_tables(texts, *names, query)
    if found and found.counts.any():
        used.difference_update(map(sidecars.of_image.get, chosen))
    else:
        found = sidecars.captions(chosen, query) or found
    return found and dataclasses.replace(found, name=lambda row: paths[chosen[row]]), unread - used


def _sources(
    paths: Sequence[str],
    images: list[int],
    beside: partners.Beside,
    columns: partners.Columns,
    query: Query,
) -> dict[int, int | str]:
    """Returns each image's source or why it has none, if they are there and asked for."""
    if "source" not in query.extra_fields:
        query.account.unread += filter(None, [columns.source_head, "sources/" * bool(beside.files)])
    elif columns.source_head:
        return {i: columns.sources.get(paths[i], "no table lists it") for i in images}
    elif beside.files:
        beside.check_names(paths)
        return {i: beside.of_image.get(i, "`sources/` has no file of that name") for i in images}
    return {}


def _warn_of_masks(paths: Sequence[str], name: str) -> None:
    """Masks in any other arrangement become examples, which is seldom what was meant."""
    marked = [path for path in paths if not splits.MASK_WORDS.isdisjoint(splits.words(path))]
    stems = collections.Counter(posixpath.splitext(path)[0] for path in set(paths))
    twins = [path for path in paths if stems[posixpath.splitext(path)[0]] > 1]
    if len(paths) <= 10 * len(marked) and len(marked) < len(paths):
        doubt = f"are named like masks ({account.some(marked, 2)})"
    elif twins:
        doubt = f"differ only in their endings ({account.some(twins, 2)})"
    else:
        return
    account.warn(
        f"Some images of {name} {doubt}, and each is read as an example. Masks belong in "
        "`masks/`, beside `images/`."
    )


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


def _shared_depth(paths: Sequence[str]) -> int:
    """Counts the outer folders that only wrap the data, as the `flowers/` in a zip does."""
    depth = 0
    while True:
        counts = collections.Counter(_folder_at(path, depth) for path in paths)
        loose = counts.pop(None, 0)
        if len(counts) != 1 or counts.total() <= loose:
            return depth
        depth += 1


def _folder_at(path: str, depth: int) -> str | None:
    parts = path.split("/")
    return parts[depth] if len(parts) > depth + 1 else None


def _group_by_split(
    paths: Sequence[str], images: list[int]
) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
    """Returns the images of each split, and its folders. Those may lie inside the classes'."""
    top = _shared_depth([paths[i] for i in images])
    for depth in itertools.count(top):
        folders = {i: _folder_at(paths[i], depth) for i in images}
        names = set(filter(None, folders.values()))
        if not names or (depth > top and not all(folders.values())):
            break
        if found := splits.group_folders(names, may_be_classes=depth == top):
            split_of = {name: split for split, members in found.items() for name in members}
            groups: dict[str, list[int]] = {split: [] for split in found}
            for i, folder in folders.items():
                if folder:
                    groups[split_of[folder]].append(i)
            return groups, found
    return {"train": images}, {}


def _report_strays(strays: list[str], total: int, name: str) -> None:
    """A cover picture beside the class folders is left out. A mostly flat folder is unclear."""
    if 2 * len(strays) >= total:
        raise UserError(
            f"{name} has {len(strays)} images outside any subfolder, such as {strays[0]}, and "
            f"{total - len(strays)} inside. Put every image in a class folder, or none."
        )
    account.warn(f"Left out {len(strays)} outside the class folders, such as {strays[0]}.")
