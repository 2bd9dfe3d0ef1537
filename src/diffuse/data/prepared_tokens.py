"""A text encoder's output for the captions of prepared data, in a subfolder for each encoder.

A record is a distinct caption in UTF-8, a zero byte, and its tokens as little-endian float16. The
records are in the order of their captions' hashes, which `keys.bin` lists.
"""

import array
import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from diffuse.data import captions, shards, storage, threads
from diffuse.data.dataset import Captions, Dataset, Texts, UnreadableError, digest
from diffuse.data.field_statistics import FieldSurvey
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress, warn

if TYPE_CHECKING:
    from diffuse.conditions.text import Text

_FORMAT_VERSION = 1
_PREFIX, _MANIFEST, _KEYS = "tokens-", "tokens.json", "keys.bin"
_MIN_PER_SHARD, _MAX_SHARDS, _BATCH_SIZE = 4096, 256, 256


class Tokens:
    """A `text_cache.Store`. Memory holds 8 bytes for each caption, from the first look-up on."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder, manifest = folder, files.read_json(folder / _MANIFEST)
        files.check_format_version(manifest, _FORMAT_VERSION, folder / _MANIFEST)
        try:
            self.encoder: str = manifest["encoder"]
            self.sha256: str = manifest["sha256"]
            self.max_tokens: int = manifest["max_tokens"]
            self.shard_bytes: list[int] = manifest["shard_bytes"]
            self._per_shard: int = manifest["captions_per_shard"]
        except KeyError as error:
            raise UserError(f"{folder / _MANIFEST} is damaged. Delete that folder.") from error
        numbers = range(len(self.shard_bytes))
        self._shards = [shards.RecordFile(folder / shards.shard_name(n)) for n in numbers]
        self._has_warned = False

    def read(self, texts: Sequence[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for text in texts:
            try:
                index = int(self._keys.searchsorted(key := np.uint64(_key(text))))
                if key in self._keys[index : index + 1]:
                    number, position = divmod(index, self._per_shard)
                    stored, _, tokens = self._shards[number].read(position).partition(b"\0")
                    found |= {text: tokens} if stored == text.encode() else {}
            except (UnreadableError, OSError, ValueError, IndexError):
                if not self._has_warned:
                    warn(
                        f"{self.folder} is damaged, so some captions are encoded again. The same "
                        "`diffuse prepare` repairs it."
                    )
                self._has_warned = True
        return found

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return np.frombuffer((self.folder / _KEYS).read_bytes(), "<u8")


def _find(prepared: epath.Path) -> list[Tokens]:
    """Returns those that are complete."""
    folders = (prepared / name for name in files.names_in(prepared) if name.startswith(_PREFIX))
    return [Tokens(folder) for folder in folders if (folder / _MANIFEST).exists()]


def attached(dataset: Dataset, folders: Iterable[epath.Path]) -> Dataset:
    """Returns the data with the tokens of these prepared folders, if its captions are open."""
    if not dataset.captions:
        return dataset
    stores = [tokens for folder in folders for tokens in _find(folder)]
    return dataset.with_captions(dataclasses.replace(dataset.captions, token_stores=stores))


def write(prepared: epath.Path, dataset: Dataset, text: "Text") -> None:
    """Resumes, repairs, and reuses the same encoder's tokens of earlier captions."""
    assert dataset.captions
    survey = FieldSurvey(dataset)
    text = text.for_data(survey).with_stores(())
    text.review(survey)
    keys, distinct = _distinct(dataset.captions, text)
    sha256 = text.opened().sha256
    per_shard = max(math.ceil(len(keys) / _MAX_SHARDS), _MIN_PER_SHARD)
    folder = prepared / f"{_PREFIX}{digest(sha256, text.max_tokens, keys)[:12]}"
    spans = list(threads.chunks(0, len(keys), per_shard))
    paths = [folder / shards.shard_name(number) for number in range(len(spans))]
    if _is_untouched(folder, paths):
        return
    (folder / _MANIFEST).unlink(missing_ok=True)
    earlier = [t for t in _find(prepared) if (t.sha256, t.max_tokens) == (sha256, text.max_tokens)]
    text = text.with_stores([*earlier, *survey.token_stores])
    with Progress("Encoding captions", len(keys), unit="captions") as progress:

        def records(span: range) -> Iterator[bytes]:
            for rows in threads.chunks(span.start, span.stop, _BATCH_SIZE):
                texts = [caption for (caption,) in distinct.read(np.array(rows))]
                for caption, tokens in zip(texts, text.tokens(texts, cache=False), strict=True):
                    if not np.isfinite(tokens).all():
                        raise UserError(
                            f"{text.encoder} gave tokens that are not finite for {caption!r}. "
                            "Check its weights."
                        )
                    yield caption.encode() + b"\0" + tokens.tobytes()
                progress.update(rows.stop)

        for span, path in zip(spans, paths, strict=True):
            if not (path.exists() and shards.is_intact(path, len(span))):
                shards.write_records(path, records(span))
    with files.replacing(folder / _KEYS) as partial:
        partial.write_bytes(keys.tobytes())
        files.flush(partial)
    manifest: dict[str, Any] = {
        "format_version": _FORMAT_VERSION,
        "encoder": text.encoder,
        "sha256": sha256,
        "max_tokens": text.max_tokens,
        "width": text.opened().config["d_model"],
        "count": len(keys),
        "captions_per_shard": per_shard,
        "shard_bytes": [path.stat().length for path in paths],
    }
    files.write_json(folder / _MANIFEST, manifest)
    for outdated in earlier:
        outdated.folder.rmtree()


def _distinct(stored: Captions, text: "Text") -> tuple[np.ndarray, Captions]:
    """Returns the sorted hashes of the captions as the encoder gets them, and a row for each."""
    keys = array.array("Q")

    def noting_keys(rows: Iterable[Texts]) -> Iterator[Texts]:
        for texts in rows:
            for caption in filter(None, text.tidied(texts)):
                keys.append(_key(caption))
                yield (caption,)

    listed = captions.collect(noting_keys(captions.each(stored)))
    distinct, first = np.unique(keys, return_index=True)
    return distinct.astype("<u8"), listed.subset(first)


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _is_untouched(folder: epath.Path, paths: Sequence[epath.Path]) -> bool:
    """Whether it is complete, and no file has changed since."""
    with contextlib.suppress(OSError, UserError):
        _, finished = storage.size_and_time(folder / _MANIFEST)
        sizes, times = zip(*map(storage.size_and_time, [*paths, folder / _KEYS]), strict=True)
        return list(sizes[:-1]) == Tokens(folder).shard_bytes and max(times) < finished
    return False
