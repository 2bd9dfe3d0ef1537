"""The metrics' names, and what each needs from the two sides."""

from collections.abc import Sequence

from diffuse.errors import UserError, suggest
from diffuse.pretrained.extractors import Extractor
from diffuse.scores.statistics import Statistics

MANIFOLD = ("precision", "recall", "density", "coverage")
# These need the features of single images, not only their moments.
FROM_ROWS = ("kid", *MANIFOLD)
METRICS = ("fd", "sfid", "kid", "is", *MANIFOLD)
SIGLIP = "siglip"


def check_request(metrics: Sequence[str], k: int, known: Sequence[str] = METRICS) -> None:
    """Refuses bad settings. It is cheap, so callers may use it before they open anything."""
    for name in metrics or [""]:
        if name not in known:
            hint = "FID is 'fd' on Inception features." if name == "fid" else suggest(name, known)
            raise UserError(f"There is no metric {name!r}. {hint}")
    if k < 1:
        raise UserError(f"k counts neighbours, so it must be at least 1, not {k}.")


def check_saved(side: Statistics, metrics: Sequence[str], *, is_fake: bool) -> None:
    has_rows = side.features is not None or side.images_file is not None
    possible = dict.fromkeys(FROM_ROWS, has_rows) | {
        "sfid": side.spatial is not None,
        "is": side.inception_score is not None or not is_fake,
    }
    if missing := [name for name in metrics if not possible.get(name, True)]:
        raise UserError(
            f"{side.origin} does not hold what is needed for {', '.join(missing)}. Give the "
            "images themselves, or leave that out of the metrics."
        )


def check_extractor(extractor: Extractor | None, metrics: Sequence[str]) -> Extractor:
    if extractor is None:
        raise UserError("Images need an extractor. Name the features, such as `inception`.")
    for name, output in (("sfid", "spatial"), ("is", "logits")):
        if name in metrics and output not in extractor.outputs:
            raise UserError(
                f"{name!r} needs Inception's {output} output, which {extractor.provenance} lacks. "
                "Use the features `inception`, or leave it out of the metrics."
            )
    return extractor


def check_neighbours(count: int, metrics: Sequence[str], k: int) -> None:
    if count <= k and set(MANIFOLD) & set(metrics):
        raise UserError(f"With k={k}, each side needs more than {k} images, and one has {count}.")
