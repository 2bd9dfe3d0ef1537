"""Tells by their names which arrays of a `.npz` are the examples, the labels and the rest."""

import dataclasses
from collections.abc import Collection, Sequence

from diffuse.data import captions, messages, splits
from diffuse.data.query import KIND_FIELDS, Query
from diffuse.errors import UserError

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "arr_1")
_NO_DATA_KEYS = ("nodata", "no_data", "fill_value", "_fillvalue", "missing_value")
_INDEX_KEYS = ("", "idx", "ids", "index", "indices", "mask", "rows")
_SPLIT_KEYS = ("split", "splits", "set", "subset", "partition")


def names_images(keys: Collection[str]) -> bool:
    """Whether one of these is a `.npz`'s key for the examples. `x` may as well be a coordinate."""
    parts = ([w for w in key.lower().split("_") if w not in splits.SPLIT_NAMES] for key in keys)
    names = [(key, "_".join(words)) for key, words in zip(keys, parts, strict=True)]
    return any(name in _IMAGE_KEYS and key.lower() != "x" for key, name in names)


def choose(keys: Sequence[str], query: Query) -> tuple[dict[str, str], bool]:
    """Returns the key of each role, and whether each split has separate arrays."""
    groups: dict[str, dict[str, str]] = {}
    for key in keys:  # Such as `images`, Keras's `x_test` or MedMNIST's `val_images`.
        words = key.lower().split("_")
        split = next((word for word in words if word in splits.SPLIT_NAMES), "train")
        groups.setdefault(split, {})["_".join(word for word in words if word != split)] = key

    def find(split: str, names: tuple[str, ...]) -> str | None:
        group = groups[splits.find(groups, split, query.name)] if groups else {}
        return next((group[name] for name in names if name in group), None)

    if len(keys) == 1:
        return {"images": keys[0]}, False
    if find("train", _IMAGE_KEYS) is None:
        raise UserError(
            f"{query.name} has no array named 'images', only {keys}. Save it with "
            "np.savez(path, images=…, labels=…)."
        )
    lists = {n: group for n, group in groups.items() if group.keys().isdisjoint(_IMAGE_KEYS)}
    groups = {name: group for name, group in groups.items() if name not in lists}
    indices = [
        key for group in lists.values() for name, key in group.items() if name in _INDEX_KEYS
    ]
    if indices and len(groups) == 1 and query.split != splits.ALL:
        raise UserError(
            f"{query.name} has `{indices[0]}`, which may list held-out images. Save a `split` "
            f"array with train, val or test for each image. {splits.READ_ALL}."
        )
    split = query.split if len(groups) > 1 else "train"  # Or `split` divides the rows later.
    label_keys: tuple[str, ...] = _LABEL_KEYS if query.reads_label_columns else ()
    label_keys = tuple(key for key in label_keys if key not in query.custom_fields)
    label_keys = (query.label_name.lower(),) if query.label_name else label_keys
    roles = {
        "images": find(split, _IMAGE_KEYS),
        "labels": find(split, label_keys),
        "training_labels": find("train", label_keys) if split != "train" else None,
        "class_names": find("train", ("class_names", "classes")),
        "names": find(split, ("names",)),
        "layout": find("train", ("layout",)),
        "no_data": find("train", _NO_DATA_KEYS),
        "mask_ids_vary": find("train", ("mask_ids_vary",)),
        "masks": find(split, ("masks",)),
        **{name: find("train", (name,)) for name in KIND_FIELDS},
        "texts": find(split, tuple(map(str.lower, captions.keys(query)))),
    }
    if query.label_name and query.label_name.lower() not in _LABEL_KEYS:
        del roles["class_names"]
    query.report.found_label_column = bool(query.label_name and roles["labels"])
    if len(groups) == 1:
        flags = tuple(key.lower() for key in keys if key.lower().startswith("is_"))
        by_name = {key.lower(): key for key in keys}
        for name in filter(by_name.get, (*_SPLIT_KEYS, *filter(splits.named_in, flags))):
            roles[f"split:{name}"] = by_name[name]
    for field in query.custom_fields:
        name = field.lower()
        roles[f"field:{field}"] = find(split, (name, f"{name}s", f"{name}es", f"{name[:-1]}ies"))
    for field in "source", "vector":
        if field in query.extra_fields:
            roles[f"{field}s"] = find(split, (f"{field}s",))
    chosen = splits.choose(groups, dataclasses.replace(query, split=split))
    present = [key for group in (groups[chosen], *lists.values()) for key in group.values()]
    messages.warn_unread("array", [key for key in present if key not in roles.values()], query.name)
    return {role: key for role, key in roles.items() if key}, len(groups) > 1
