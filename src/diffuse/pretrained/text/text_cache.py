"""Keeps a text encoder's output on the disk, so that it runs once for each distinct text."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from diffuse.pretrained.text.t5 import Encoder
from diffuse.utils import files
from diffuse.utils.progress import warn

MOST_BYTES = 2**35
"""A cache stops growing at this size, which holds a million short captions of FLAN-T5-small."""
_PAGE = 2**12


class Store(Protocol):
    """What an encoder made of some texts ahead of time, as `diffuse prepare` keeps it."""

    encoder: str
    sha256: str
    max_tokens: int

    def read(self, texts: Sequence[str]) -> dict[str, bytes]:
        """Returns little-endian float16, for the texts that it holds."""


def encoded(
    encoder: Encoder,
    texts: Sequence[str],
    max_tokens: int,
    stores: Sequence[Store] = (),
    *,
    cache: bool = True,
) -> list[np.ndarray]:
    """Returns `encoder.encode`'s arrays as float16, the same whether or not they were kept."""
    width, found = encoder.config["d_model"], dict[str, bytes]()

    def missing() -> list[str]:
        return [text for text in dict.fromkeys(texts) if text not in found]

    for store in (store for store in stores if store.sha256 == encoder.sha256):
        # Under another limit, only a text that neither limit cuts has the same tokens.
        most = min(max_tokens, store.max_tokens - (store.max_tokens != max_tokens)) * width * 2
        found |= {text: kept for text, kept in store.read(missing()).items() if len(kept) <= most}
    if rest := missing():
        found |= (_cached if cache else _computed)(encoder, rest, max_tokens)
    return [np.frombuffer(found[text], "<f2").reshape(-1, width) for text in texts]


def warn_of_misfit(stores: Sequence[Store], encoder: Encoder, max_tokens: int) -> None:
    limits = [store.max_tokens for store in stores if store.sha256 == encoder.sha256]
    if not limits:
        warn(
            f"The data's tokens were made by another text encoder, {stores[0].encoder} "
            f"(hash {stores[0].sha256[:12]}, not {encoder.sha256[:12]}), so its captions are "
            "encoded anew. To store these too, prepare it again with this --text_encoder."
        )
    elif max_tokens not in limits:
        warn(
            f"The data's tokens were prepared with --max_tokens={limits[0]}, and the "
            f"model's is {max_tokens}, so captions past the lower limit are encoded anew."
        )


def _computed(encoder: Encoder, texts: Sequence[str], max_tokens: int) -> dict[str, bytes]:
    arrays = zip(texts, encoder.encode(texts, max_tokens), strict=True)
    return {text: array.astype("<f2").tobytes() for text, array in arrays}


def _cached(encoder: Encoder, texts: Sequence[str], max_tokens: int) -> dict[str, bytes]:
    folder = files.cache_dir("text")
    with files.writing(f"to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    name = f"{encoder.sha256[:32]}-{encoder.config_sha256[:8]}-{max_tokens}.sqlite"
    path, found = os.fspath(folder / name), {}
    try:
        found = _read(path, texts)
    except sqlite3.DatabaseError as error:
        _warn(path, str(error))
    if missing := [text for text in texts if text not in found]:
        found |= (new := _computed(encoder, missing, max_tokens))
        try:
            _write(path, new)
        except sqlite3.DatabaseError as error:
            _warn(path, str(error))
    return found


def _read(path: str, texts: Sequence[str]) -> dict[str, bytes]:
    with contextlib.closing(_connect(path)) as cache:
        rows = (cache.execute("SELECT * FROM texts WHERE text = ?", [t]).fetchone() for t in texts)
        return dict(filter(None, rows))


def _write(path: str, tokens: dict[str, bytes]) -> None:
    with contextlib.closing(_connect(path)) as cache, cache:
        cache.execute(f"PRAGMA max_page_count = {MOST_BYTES // _PAGE}")
        cache.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", tokens.items())


def _connect(path: str) -> sqlite3.Connection:
    """Threads and the processes of a sweep each open a connection."""
    cache = sqlite3.connect(path, timeout=60)
    cache.execute("CREATE TABLE IF NOT EXISTS texts (text TEXT PRIMARY KEY, tokens BLOB)")
    return cache


@functools.cache
def _warn(path: str, cause: str) -> None:
    warn(f"{path} keeps no more captions ({cause}), so some are encoded at each use.")
