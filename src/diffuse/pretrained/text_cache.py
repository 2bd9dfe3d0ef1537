"""Keeps a text encoder's output on the disk, so that it runs once for each distinct text."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Sequence

import numpy as np

from diffuse import files
from diffuse.pretrained.t5 import Encoder
from diffuse.progress import say

MOST_BYTES = 2**35
"""A cache stops growing at this size, which holds a million short captions of FLAN-T5-small."""
_PAGE = 2**12


def encoded(encoder: Encoder, texts: Sequence[str], max_tokens: int) -> list[np.ndarray]:
    """Returns `encoder.encode`'s arrays as float16, the same whether or not they were kept."""
    folder = files.cache_dir("text")
    with files.writing(f"to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    path = os.fspath(folder / f"{encoder.sha256[:32]}-{max_tokens}.sqlite")
    distinct, found = list(dict.fromkeys(texts)), {}
    try:
        found = _read(path, distinct)
    except sqlite3.DatabaseError as error:
        _warn(path, str(error))
    if missing := [text for text in distinct if text not in found]:
        arrays = zip(missing, encoder.encode(missing, max_tokens), strict=True)
        new = {text: array.astype("<f2").tobytes() for text, array in arrays}
        found |= new
        try:
            _write(path, new)
        except sqlite3.DatabaseError as error:
            _warn(path, str(error))
    width = encoder.config["d_model"]
    return [np.frombuffer(found[text], "<f2").reshape(-1, width) for text in texts]


def _read(path: str, texts: Sequence[str]) -> dict[str, bytes]:
    with contextlib.closing(_connect(path)) as cache:
        rows = (cache.execute("SELECT * FROM texts WHERE text = ?", [t]).fetchone() for t in texts)
        return dict(filter(None, rows))


def _write(path: str, tokens: dict[str, bytes]) -> None:
    with contextlib.closing(_connect(path)) as cache, cache:
        cache.execute(f"PRAGMA max_page_count = {MOST_BYTES // _PAGE}")
        cache.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", tokens.items())


def _connect(path: str) -> sqlite3.Connection:
    """Threads and the processes of a sweep each have their own."""
    cache = sqlite3.connect(path, timeout=60)
    cache.execute("CREATE TABLE IF NOT EXISTS texts (text TEXT PRIMARY KEY, tokens BLOB)")
    return cache


@functools.cache
def _warn(path: str, cause: str) -> None:
    say(f"warning: {path} keeps no more captions ({cause}), so some are encoded at each use.")
