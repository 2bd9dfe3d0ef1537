"""Finds the examples in a tree of files, and their splits and classes by its folders."""

import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from diffuse.data import classes, decoding, messages, splits
from diffuse.data.classes import Label
from diffuse.data.dataset import Dataset, digest
from diffuse.data.query import Query
from diffuse.data.readers import (
    caption_files,
    image_files,
    label_files,
    metadata,
    numeric_columns,
    sequence_files,
    sidecars,
    videos,
)
from diffuse.data.readers.file_tree import Marks, Tree, folder_at, is_hidden, shared_depth
from diffuse.data.readers.metadata import Table
from diffuse.data.storage import stem, suffix
from diffuse.errors import UserError, require_extra
from diffuse.utils.progress import warn

# These come by the million beside images, so they are not opened to look for a misnamed one.
_SIDECAR_SUFFIXES = frozenset({"txt", "json", "cls", "xml", "caption", "npy", "npz"})
_MAX_STRAYS = 3
_SHARD = re.compile(r"(shard|part|chunk|batch|vol|images?|imgs?|data)[-_ ]?[0-9]+", re.IGNORECASE)
_AS_CLASSES = f"If they are classes, set {messages.option('label_column', 'folders')}"


def open_tree(tree: Tree, query: Query) -> Dataset:
    are_cut = query.is_video or query.is_tokens or query.length
    return (sequence_files if are_cut else image_files).to_dataset(find_images(tree, query), query)


def find_images(
    tree: Tree, query: Query, training_classes: Sequence[str] | None = None
) -> image_files.ImageFiles:
    """Returns the images of the requested split, in sorted path order.

    With `training_classes`, the training split is stored elsewhere, and the whole tree is this one.
    """
    paths = tree.paths
    visible = [i for i, path in enumerate(paths) if not is_hidden(path)]
    visible.sort(key=lambda i: paths[i].replace("/", "\0"))
    candidates = _candidates(tree, visible, query)
    unread = set(visible) - set(candidates)
    found = sidecars.find(tree, candidates, [i for i in visible if i in unread], query)
    images, tables = found.images, found.tables
    numbers = numeric_columns.read(tables, query)
    marks, used = label_files.from_sidecars(tree, images, unread, query)
    stated, are_final = label_files.stated(tree, images, unread, tables, marks, query)
    unread -= used | {i for i in unread if paths[i] in {table.path for table in tables}}

    groups, split_folders, lost = {"train": images}, dict[str, list[str]](), list[int]()
    chosen = images
    if training_classes is None:
        groups, split_folders = _by_split(paths, images, query, has_labels=stated is not None)
        unread |= set(images).difference(*groups.values())
        groups, lost = _divided(groups, paths, tables, marks, query)
        shown = {split: " + ".join(folders) for split, folders in split_folders.items()}
        members = set(splits.members(groups, query, shown))
        chosen = [i for i in images if i in members]
    training = splits.training(groups) or chosen
    if len(groups) == 1 and not query.report.split:  # As in an archive of `test/` alone.
        wrappers = paths[chosen[-1]].split("/")[: shared_depth(tree.paths_of(chosen))]
        query.report.split = splits.named_in("/".join(wrappers)) or ""

    is_by_folder = stated is None and query.label_column != "none"
    if is_by_folder:
        query.report.found_label_column |= query.label_column == "folders"
        folders = list(itertools.chain(*split_folders.values()))
        class_of = _class_of(tree.paths_of(training), folders, training_classes or (), query)
        stated = {i: class_of(paths[i]) for i in (*training, *chosen)}
    elif stated and not are_final:
        stated = _with_folder_names(stated, paths, training, chosen)
    label_of = (stated or {}).get
    training_labels = (training_classes or []) if chosen == training else [*map(label_of, training)]
    rows, labels = chosen, list(map(label_of, chosen))
    if is_by_folder:
        rows, labels = _without_strays(rows, labels, paths, training_labels, query)
    labelled = classes.number_classes(
        labels, query, lambda n: paths[rows[n]], training_labels=training_labels
    )
    labelled.left_out.extend(splits.lacks_split(paths[i]) for i in lost)
    rows = [rows[n] for n in labelled.rows]

    captions, used = caption_files.find(tree, tables, images, rows, unread | used, query)
    metadata.warn_unread(tables, has_labels=bool(labelled.class_names))
    if query.split in ("train", splits.ALL) or training_classes is not None:
        messages.warn_unread_files(tree.paths_of(unread - used | found.unpaired), query.name)
    files = found.files_of(rows)
    listed = list(itertools.chain(*files.values()))
    present = [i for i in listed if isinstance(i, int)]
    names = tree.paths_of(rows)
    return image_files.ImageFiles(
        {field: _file_reader(tree, indices) for field, indices in files.items()},
        lambda index: (
            query.name
            if len(paths) == 1 and query.name.endswith(paths[0])
            else f"{names[index]} in {query.name}"
        ),
        labelled,
        digest(tree.stamp(present), [paths[i] if isinstance(i, int) else i for i in listed]),
        *numeric_columns.stacked(numbers, names, query),
        captions=captions,
        paths=names,
        place=lambda field, n: None if isinstance(i := files[field][n], str) else tree.place(i),
        source_name=lambda index: "" if isinstance(i := files["source"][index], str) else paths[i],
    )


def _file_reader(tree: Tree, files: Sequence[int | str]) -> Callable[[int], bytes]:
    def read(index: int) -> bytes:
        if isinstance(file := files[index], str):
            raise ValueError(file)
        return tree.read(file, None)

    return read


def _candidates(tree: Tree, visible: list[int], query: Query) -> list[int]:
    """Returns the files that may be examples, masks or sources."""
    scans = [i for i in visible if suffix(tree.paths[i]) == "nii"]
    if scans and query.is_volume:
        require_extra("nifti", ["nibabel"], f"read the NIfTI files of {query.name}")
        return _without_decathlon_tests(tree, scans, query)
    films = [i for i in visible if suffix(tree.paths[i]) in videos.SUFFIXES]
    if films and query.is_video:
        return films
    arrays = [i for i in visible if suffix(tree.paths[i]) == "npy"]
    if arrays and not query.is_image:
        return arrays
    images = [i for i in visible if _is_image(tree, i)]
    if (scans or films) and not images:
        held, kind = ("NIfTI files", "volumes") if scans else ("videos", "video")
        raise UserError(f"{query.name} holds {held}. Use --cfg={kind}, or --kind={kind}.")
    if images:
        query.require_images()
    elif not query.is_image:
        raise UserError(
            f"{query.name} has no file that holds an array of {query.axes}. Check the path."
        )
    if not query.all_images and are_arrays(tree.paths_of(arrays), len(images)):
        return arrays
    if not images:
        raise UserError(
            f"{query.name} holds no images. Point at a folder or archive of JPEG, PNG, WebP, "
            "BMP, GIF, TIFF or .npy files."
        )
    return images


def _without_decathlon_tests(tree: Tree, scans: list[int], query: Query) -> list[int]:
    """Its `imagesTs/` has no masks, so it can serve neither training nor the evaluators."""
    kept = [i for i in scans if not re.search("(^|/)(images|labels)Ts/", tree.paths[i])]
    training = [path for path in tree.paths_of(kept) if "imagesTr/" in path]
    if any(stem(path).endswith("_0000") for path in training):
        for path in (path for path in training if stem(path).endswith("_0001")):
            raise UserError(
                f"{query.name} has a file for each channel, such as {path}. Join those of each "
                "case along a fourth axis, as nibabel.concat_images does."
            )
    return kept if training else scans


def are_arrays(paths: Sequence[str], image_count: int) -> bool:
    """Whether each example is a `.npy`. An image or two beside many of those are previews."""
    names = [stem(posixpath.basename(path)) for path in paths if suffix(path) == "npy"]
    whole_sets = {"images", "labels", "x", "y", "data"}
    is_whole_set = any(
        set(name.lower().split("_")) - splits.SPLIT_NAMES <= whole_sets for name in names
    )
    return len(names) > 1 and not is_whole_set and image_count <= min(2, len(names) // 4)


def _is_image(tree: Tree, index: int) -> bool:
    ending = suffix(tree.paths[index])
    if ending in decoding.IMAGE_SUFFIXES or ending in _SIDECAR_SUFFIXES:
        return ending in decoding.IMAGE_SUFFIXES
    try:
        return decoding.has_image_signature(tree.read(index, decoding.SIGNATURE_BYTES))
    except Exception:  # Neither its name nor its bytes say that it is an image.
        return False


def _divided(
    groups: dict[str, list[int]],
    paths: Sequence[str],
    tables: Sequence[Table],
    marks: dict[int, Marks],
    query: Query,
) -> tuple[dict[str, list[int]], list[int]]:
    """Honours the splits that tables and sidecars state or, failing those, that names show."""
    rows, in_tables = splits.training(groups), metadata.stated_splits(tables, query)
    meanings = splits.of_column("split", {split for _, split in marks.values()}) or {}
    stated = {i: meanings[split] for i, (_, split) in marks.items() if split}
    stated |= {i: in_tables[paths[i]] for i in rows if paths[i] in in_tables}
    groups, lost = splits.divided(groups, stated, query)
    if len(groups) > 1 or lost or query.split == splits.ALL:
        return groups, lost
    top = shared_depth([paths[i] for i in rows])
    inner = [paths[i].split("/", top)[-1] for i in rows]
    if not any(named := splits.of_folders(inner)):
        named = splits.of_file_names(inner, query.name)
    if not any(named):
        return groups, lost
    return splits.by_names(dict(zip(rows, named, strict=True)), paths.__getitem__, query), []


def _by_split(
    paths: Sequence[str], images: list[int], query: Query, *, has_labels: bool
) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
    """Returns the images of each split, and its folders. Those may lie inside the classes'."""
    top = shared_depth([paths[i] for i in images])
    for depth in itertools.count(top):
        folders = {i: folder_at(paths[i], depth) for i in images}
        names = set(filter(None, folders.values()))
        if not names or (depth > top and not all(folders.values())):
            break
        if found := splits.group_folders(names, may_be_classes=depth == top):
            split_of = {name: split for split, members in found.items() for name in members}
            groups: dict[str, list[int]] = {split: [] for split in found}
            for i, folder in folders.items():
                if folder:
                    groups[split_of[folder]].append(i)
            if depth > top or has_labels or not _are_classes(paths, groups, names, top, query):
                return groups, found
            break
    return {"train": images}, {}


def _are_classes(
    paths: Sequence[str], groups: dict[str, list[int]], names: set[str], top: int, query: Query
) -> bool:
    """Beside `bus/` and `test/`, a `train/` with no subfolders may hold the vehicle."""
    training = [paths[i] for i in splits.training(groups)]
    depth, unclear = shared_depth(training), splits.possible_classes(names)
    if not unclear or query.label_column == "none" or any(folder_at(p, depth) for p in training):
        return False
    inner = {
        folder_at(paths[i], top + 1) for split in splits.HELD_OUT for i in groups.get(split, ())
    }
    if query.label_column == "folders" or not inner.isdisjoint(unclear):
        return True
    raise UserError(
        f"It is unclear whether the folders {messages.preview(sorted(names))} of {query.name} are "
        f"splits or classes. {_AS_CLASSES}. If they are splits, set it to none."
    )


def _class_of(
    training: Sequence[str], split_folders: Collection[str], known: Collection[str], query: Query
) -> Callable[[str], str | None]:
    """Returns the function from an image's path to its class folder.

    Args:
        training: The paths that decide which level of folders holds the classes.
        known: The classes, if they come from a training split that is stored elsewhere.
    """
    depth = shared_depth(training)
    while query.label_column != "folders" and not known and _are_shards(training, depth, query):
        depth = shared_depth(training, depth + 1)
        if not all(folder_at(path, depth) for path in training):
            return lambda _: None
    # Where `trainA` and `trainB` are the classes, `testA` must be one of them.
    renamed = {name: splits.without_split(name) for name in split_folders}

    def at_depth(path: str) -> str | None:
        folder = folder_at(path, depth)
        return folder and renamed.get(folder, folder)

    names = set(known or filter(None, map(at_depth, training)))
    wrappers = {name for name in names if splits.plainly_named(name) in splits.HELD_OUT}
    names -= set() if query.label_column == "folders" else wrappers
    if not names and (wrappers or query.split.lower() in splits.HELD_OUT):
        return lambda _: None

    def find(path: str) -> str | None:
        if (folder := at_depth(path)) in names:
            return folder
        # Held-out classes may lie at another depth, as `val/cat/` does beside `cat/`.
        folders = path.split("/")[0 if known else 1 : -1]
        return next((name for name in reversed(folders) if name in names), folder)

    return find


def _are_shards(paths: Sequence[str], depth: int, query: Query) -> bool:
    """FFHQ's `01000/` and img2dataset's `00001/` are shards. GTSRB's `00001/` is a class."""
    names = sorted(set(filter(None, (folder_at(path, depth) for path in paths))))
    is_padded = all(map(str.isdecimal, names)) and len(set(map(len, names))) == 1
    is_padded = is_padded and len(names[0]) >= 3 and names[0].startswith("0")
    if len(names) < 2 or not (is_padded or all(map(_SHARD.fullmatch, names))):
        return False
    folders = f"The folders {messages.preview(names, 3)} of {query.name}"
    if is_padded and not (len(names[0]) > 3 and _numbers_run_on(paths)):
        raise UserError(
            f"{folders} may be classes, or only shards. {_AS_CLASSES}. If not, set it to none."
        )
    warn(f"{folders} are read as shards. {_AS_CLASSES}.")
    return True


def _numbers_run_on(paths: Sequence[str]) -> bool:
    """Whether the files have one series of numbers, which each folder takes up from the last."""
    found = [
        re.fullmatch(r"\D*([0-9]+)\D*", posixpath.basename(path).partition(".")[0])
        for path in paths
    ]
    spans: dict[str, list[int]] = {}
    for path, match in zip(paths, found, strict=True):
        spans.setdefault(posixpath.dirname(path), []).append(int(match[1]) if match else -1)
    return all(found) and all(max(a) < min(b) for a, b in itertools.pairwise(spans.values()))


def _with_folder_names(
    labels: Mapping[int, Label | None], paths: Sequence[str], training: list[int], chosen: list[int]
) -> Mapping[int, Label | None]:
    """Class folders that agree with the labels have the better names: `cat` for a table's `0`."""
    depth = shared_depth([paths[i] for i in training])
    pairs = {(labels.get(i), folder_at(paths[i], depth)) for i in training}
    names, folders = dict(pairs), {folder for _, folder in pairs}
    if not len(pairs) == len(names) == len(folders) or None in {*names, *folders}:
        return labels
    named: dict[int, Label | None] = {i: names.get(label, label) for i, label in labels.items()}
    for i in set(chosen) - named.keys():
        named[i] = next((name for name in paths[i].split("/")[:-1] if name in folders), None)
    return named


def _without_strays(
    rows: list[int],
    labels: list[Label | None],
    paths: Sequence[str],
    training_labels: Sequence[Label | None],
    query: Query,
) -> tuple[list[int], list[Label | None]]:
    """Leaves out a cover image beside the class folders. More than a few lack their labels."""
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
    if not 0 < len(strays) <= _MAX_STRAYS or len(strays) == len(rows):
        return rows, labels
    warn(f"Left out {messages.preview(strays)}, outside the class folders.")
    kept = [n for n, label in enumerate(labels) if label is not None]
    return [rows[n] for n in kept], [labels[n] for n in kept]
