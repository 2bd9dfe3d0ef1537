"""Guidance scales for one trained run. Add --from_run=runs/dit --eval_names=fid."""

from collections.abc import Iterator


def sweep() -> Iterator[dict[str, object]]:
    for scale in (1.0, 1.5, 2.0, 3.0, 5.0):
        yield {"aux.guidance": scale}
