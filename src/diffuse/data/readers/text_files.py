"""Reads text as tokens: by characters or by a tokenizer, as lines or as windows."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import messages, splits, storage
from diffuse.data.dataset import Dataset
from diffuse.data.query import Query
from diffuse.data.readers import arrays
from diffuse.data.recordings import Recording
from diffuse.errors import UserError, first_line
from diffuse.pretrained import hub
from diffuse.utils import files

SUFFIXES = (".txt", ".text", ".md")
_LONGEST_LINE = 4096
_HEADING = re.compile(r"^=== sample \d+.* ===\n", re.MULTILINE)
_NUMBER = r"-?\d+(\.\d*)?(e[-+]\d+)?"
_ROW = re.compile(rf"\s*{_NUMBER}([\s,]+{_NUMBER})+\s*")
# A tokenizer keeps many bytes for each token of the text that it is given at once.
_PIECE = re.compile(r".{1,65536}[^\n]{0,65536}", re.DOTALL)


def with_tokenizer(query: Query) -> Query:
    """Puts a tokenizer's JSON in place of its name, so that a model needs nothing else."""
    kind = query.kind
    if not isinstance(kind, kinds.Tokens) or not kind.tokenizer or kind.tokenizer.startswith("{"):
        return query
    import tokenizers

    path = files.absolute(kind.tokenizer)
    if path.suffix.lower() != ".json":
        path = epath.Path(hub.locate(kind.tokenizer, ["tokenizer.json"])) / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text())
    except Exception as error:  # The library raises no narrower type.
        raise UserError(
            f"Cannot read the tokenizer {path} ({first_line(error)}). Give a tokenizer.json, or a "
            "folder or hub name that has one."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return dataclasses.replace(query, kind=dataclasses.replace(kind, tokenizer=tokenizer.to_str()))


def among(paths: Sequence[str]) -> list[str]:
    """Returns a folder's text files, unless they are the captions or the notes of arrays."""
    if any(storage.suffix(path) in ("npy", "npz") for path in paths):
        return []
    texts = (path for path in paths if path.lower().endswith(SUFFIXES))
    return sorted(path for path in texts if not messages.is_documentation(path))


def sample_length(spec: str) -> int | None:
    """Returns the characters in each sample of a file that `diffuse sample` wrote with headings."""
    path = files.absolute(spec)
    if not (spec.lower().endswith(SUFFIXES) and path.exists() and not path.is_dir()):
        return None
    return next(map(len, _samples(_text(path, spec))), None)


def open_files(folder: epath.Path, names: Sequence[str], query: Query) -> Dataset:
    """The names of files and folders give the splits, and any other first folder the class."""
    if not query.is_tokens:
        raise UserError(f"{query.name} is text. Use --cfg=tokens, or --kind=tokens.")
    shown = [f"{name} in {query.name}" for name in names] if names[1:] else [query.name]
    texts = {
        as_shown: _text(folder / n, as_shown) for n, as_shown in zip(names, shown, strict=True)
    }
    parts = [[*name.split("/")[:-1], storage.stem(name.split("/")[-1])] for name in names]
    found = [next(filter(None, map(splits.plainly_named, each)), "train") for each in parts]
    labels = [next((p for p in each[:-1] if not splits.plainly_named(p)), "") for each in parts]
    of_files = {"split": found} if len(set(found)) > 1 else {}
    return to_dataset(texts, of_files | ({"labels": labels} if all(labels) else {}), query)


def to_dataset(
    texts: Mapping[str, str], of_texts: Mapping[str, Sequence[str]], query: Query
) -> Dataset:
    """`texts` are by name, and `of_texts` has arrays of a `.npz`, with a row for each."""
    kind = _fitted(list(texts.values()), query)
    query, recording = dataclasses.replace(query, kind=kind), None
    # Numbers, lines and samples are whole examples.
    wholes = [
        list(filter(str.strip, text.split("\n")))
        if kind.by_line or not kind.is_text
        else _samples(text)
        for text in texts.values()
    ]
    if all(wholes):
        rows = [kind.encode_all(each, name) for each, name in zip(wholes, texts, strict=True)]
        length = query.length or _longest(rows, query.name)
        tokens = np.concatenate(
            [kind.stacked(each, length, name) for each, name in zip(rows, texts, strict=True)]
        )
        counts = list(map(len, rows))
    else:
        each = [np.concatenate(kind.encode_all(_PIECE.findall(t), n)) for n, t in texts.items()]
        tokens, recording = np.concatenate(each), Recording.of(list(map(len, each)))
        counts = [1] * len(each)
    entries = {key: np.repeat(values, counts) for key, values in of_texts.items()}
    entries |= {"images": tokens} | (
        {"names": np.array(list(texts))} if counts[1:] and recording else {}
    )
    return arrays.to_dataset(entries, epath.Path(query.name), query, recording=recording, stamp="")


def _fitted(texts: Sequence[str], query: Query) -> kinds.Tokens:
    """A vocabulary that is not given is that of every split."""
    kind = query.kind
    assert isinstance(kind, kinds.Tokens)
    if kind.vocabulary_size or (not kind.is_text and all(map(_are_numbers, texts))):
        return kind
    has_samples = any(map(_HEADING.match, texts))
    by_line = kind.by_line or not (query.length or has_samples)
    if not kind.is_text:
        found = set[str]().union(*("".join(_samples(text)) or text for text in texts))
        kind = dataclasses.replace(kind, characters="".join(sorted(found - set("\n" * by_line))))
    return dataclasses.replace(kind, by_line=by_line).sized()


def _are_numbers(text: str) -> bool:
    """As `np.savetxt` writes an array, and `diffuse sample` writes tokens that are no text."""
    return all(map(_ROW.fullmatch, filter(str.strip, text.split("\n"))))


def _text(path: epath.Path, name: str) -> str:
    text = files.decode_text(path.read_bytes(), name).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text or not text.strip():
        raise UserError(f"{name} is empty, or is not plain text. Give text in UTF-8.")
    return text


def _samples(text: str) -> list[str]:
    parts = _HEADING.split(text)[1:] if _HEADING.match(text) else []
    return [part.removesuffix("\n") for part in parts]


def _longest(rows: Sequence[Sequence[np.ndarray]], name: str) -> int:
    if (longest := max(len(row) for each in rows for row in each)) > _LONGEST_LINE:
        raise UserError(
            f"{name} has a line of {longest:,} tokens, and without a length each line is an "
            "example. To cut it into windows, set aux.length (--length in a command)."
        )
    return longest
