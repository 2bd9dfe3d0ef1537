"""Guidance scales, on one training. For a trained run, add --from_run=DIR --eval_names=fid."""

from collections.abc import Iterator


def sweep() -> Iterator[dict[str, object]]:
    for scale in (1.0, 1.5, 2.0, 3.0, 5.0):
        yield {"aux.guidance": scale}
