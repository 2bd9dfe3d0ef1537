"""Tells masks from examples where they lie among them, as `7_mask.png` does beside `7.png`."""

import contextlib
import posixpath
import re
import statistics
from collections.abc import Sequence

from diffuse.data import account, decoding, folder_names, splits
from diffuse.data.dataset import Query, stratified
from diffuse.data.tree import Tree, stem, suffix
from diffuse.errors import UserError

_MAY_BE_MASK = re.compile("|".join(splits.MASK_WORDS), re.IGNORECASE)
_ROLE_WORDS = splits.MASK_WORDS | splits.IMAGE_WORDS
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_MOST_COLOURS = 64
KEEP_ALL = f"If they are examples, set {account.option('all_images')}"


def bare(path: str) -> str:
    """Gives `images/7.jpg`, `masks/7.png` and `7_mask.png` the same name."""
    tokens = map(str.lower, _TOKEN.findall(stem(path)))
    return " ".join(token for token in tokens if token not in _ROLE_WORDS)


def find(
    tree: Tree, paths: Sequence[str], images: Sequence[int], query: Query
) -> dict[int, int | None]:
    """Returns each mask, with its image if that is known."""
    top = folder_names.shared_depth([paths[i] for i in images])
    paths = [path.split("/", top)[-1] for path in paths]
    by_word: dict[str, list[int]] = {}
    for i in (i for i in images if _MAY_BE_MASK.search(paths[i])):
        for word in splits.MASK_WORDS.intersection(splits.words(stem(paths[i]))):
            by_word.setdefault(word, []).append(i)
    # A word that all share, as in `with_mask/` and `without_mask/`, marks nothing.
    groups = {word: group for word, group in sorted(by_word.items()) if len(group) < len(images)}
    marked = {i for group in groups.values() for i in group}
    plain = [i for i in images if i not in marked]
    found = _twins(tree, paths, plain, query)
    by_name = {tree.within(i, bare(paths[i])): i for i in plain if i not in found} if groups else {}
    for word, group in groups.items() if plain else ():
        partners = {i: by_name.get(tree.within(i, bare(paths[i]))) for i in group}
        clear = {
            i: own
            for i, own in partners.items()
            if own is not None and _is_clear(paths[i], paths[own], word)
        }
        are_all_masks = 2 * len(clear) >= len(group) or _look_like_masks(tree, group, plain)
        masks = partners if are_all_masks else clear
        found |= dict.fromkeys(masks) if word == "depth" else masks  # Depths are not ids.
    return found


def _is_clear(mask: str, image: str, word: str) -> bool:
    """`face_mask/` may be a class beside `face/`, but `labels/` is none beside `images/`."""
    folders = set(image.split("/")[:-1]) - set(mask.split("/"))
    own = {word for folder in folders for word in splits.words(folder)}
    return word in splits.words(posixpath.basename(mask)) or not own.isdisjoint(
        splits.IMAGE_WORDS | splits.SPLIT_NAMES
    )


def _twins(
    tree: Tree, paths: Sequence[str], images: Sequence[int], query: Query
) -> dict[int, int | None]:
    """Finds the masks among files such as `7.png` beside `7.jpg`."""
    photos = {
        tree.within(i, stem(paths[i])): i for i in images if suffix(paths[i]) in ("jpg", "jpeg")
    }
    others = (i for i in images if suffix(paths[i]) not in ("jpg", "jpeg"))
    twins = {i: photos[name] for i in others if (name := tree.within(i, stem(paths[i]))) in photos}
    if twins and _look_like_masks(tree, list(twins), list(twins.values())):
        return dict(twins)
    if 4 * len(twins) > len(images):
        twin, photo = next(iter(twins.items()))
        raise UserError(
            f"Most images of {query.name} come in pairs, such as {paths[photo]} and {paths[twin]}. "
            f"If the second are masks, put them in `masks/` beside `images/`. {KEEP_ALL}."
        )
    return {}


def _look_like_masks(tree: Tree, candidates: Sequence[int], images: Sequence[int]) -> bool:
    """Masks have a few colours, and far fewer than their images."""

    def colours(files: Sequence[int]) -> list[int]:
        counts = []
        for n in stratified(min(len(files), 8), len(files)):
            with contextlib.suppress(Exception):  # The check of the images names a damaged one.
                found = decoding.decode(tree.read(files[n], None)).getcolors(4 * _MOST_COLOURS)
                counts.append(len(found) if found else 4 * _MOST_COLOURS)
        return counts or [0]

    most = max(colours(candidates))
    return 2 <= most <= _MOST_COLOURS and 4 * most <= statistics.median(colours(images))
