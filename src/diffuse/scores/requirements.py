"""The metrics' names, what each needs, and whether two sets of features may be compared."""

from collections.abc import Sequence

from diffuse.errors import UserError, suggest
from diffuse.pretrained.features.extractors import Extractor, Provenance, frechet_name
from diffuse.scores.statistics import Statistics

MANIFOLD = ("precision", "recall", "density", "coverage")
# These need the features of single images, not only their moments.
FROM_ROWS = ("kid", *MANIFOLD)
METRICS = ("fd", "sfid", "kid", "is", *MANIFOLD)
SIGLIP = "siglip"
_ENOUGH_FOR_MOMENTS, _ENOUGH_FOR_THE_REST = 10_000, 1000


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


def check_recorded(sides: Sequence[object]) -> None:
    """Where the user names no features, refuses sides that leave it open whether they agree."""
    saved = [side for side in sides if isinstance(side, Statistics)]
    unknown = [side for side in saved if not (side.provenance or side.convention)]
    if 0 < len(unknown) < len(sides):
        raise UserError(
            f"{unknown[0].origin} does not record what made its features. Say so with --features, "
            "such as --features=inception. If its rows are examples, add --kind=points."
        )
    resizes = {s.provenance.preprocessing if s.provenance else s.convention for s in saved}
    if len(resizes) > 1 and any(side.convention == "pytorch-fid" for side in saved):
        raise UserError(
            "One side has pytorch-fid's layout, and the other was made another way. If both used "
            "ADM's resize, add --features=inception@adm. Otherwise give the images themselves."
        )


def check_provenance(statistics: Statistics, other: Provenance) -> list[str]:
    """Refuses statistics known not to come from `other`, and says what is assumed of others."""
    made, origin, implied = statistics.provenance, statistics.origin, statistics.convention
    if made and made.scale != other.scale:
        cause = "float data, standardised by its own statistics" if made.scale else "8-bit data"
        raise UserError(
            f"{origin} was saved from {cause}, and the other side is not read that way. Give "
            "the samples themselves, in the real data's form."
        )
    if made and made != other:
        raise UserError(
            f"{origin} was made with {made}, and the other side uses {other}. Score with the "
            f"features {made.spec}, or save the statistics again."
        )
    if made:
        return []
    if implied and other.name != "inception":
        raise UserError(
            f"{origin} holds Inception statistics, and the other side uses {other}. Score with "
            "the features `inception`, or give the real images."
        )
    if implied == "adm" != other.preprocessing:
        raise UserError(
            f"{origin} uses ADM's resize, and the other side uses {other}. "
            "Score with the features inception@adm."
        )
    warnings = []
    if not implied or frechet_name(other) != "fid":
        warnings.append(f"{origin} does not record its extractor. It is taken to be {other}.")
    # Several tools write a bare mu and sigma, so there the user may know better.
    if implied and implied != other.preprocessing:
        warnings.append(f"{origin} has pytorch-fid's layout, and is taken to use ADM's resize.")
    return warnings


def check_shapes(real: Statistics, size: tuple[int, ...] | None, width: int) -> None:
    """Takes the other side's size without channels, and the width of its features."""
    if real.image_size is not None and size is not None and real.image_size != size:
        ours, theirs = ("×".join(map(str, sides)) or "1" for sides in (real.image_size, size))
        raise UserError(
            f"The statistics of {real.origin} come from {ours} pixels, and the other side has "
            f"{theirs}. Use the same size for both."
        )
    if len(real.pooled.mean) != width:
        raise UserError(
            f"The features of {real.origin} are {len(real.pooled.mean)} wide, and the other "
            f"side's are {width}. Use the same extractor and channels for both."
        )


def sample_size_warnings(real: Statistics, fake: Statistics, metrics: Sequence[str]) -> list[str]:
    counts = [side.pooled.count for side in (real, fake) if side.pooled.count is not None]
    fewest, width = min(counts, default=_ENOUGH_FOR_MOMENTS), len(real.pooled.mean)
    too_few, is_frechet = f"{fewest} {real.noun} are too few for", {"fd", "sfid"} & set(metrics)
    if is_frechet and counts and fewest <= width:
        return [
            f"{too_few} {width} features: the covariance is singular, and the Fréchet distance is "
            "mostly bias. Compare it only at the same counts."
        ]
    if is_frechet and fewest < _ENOUGH_FOR_MOMENTS:
        return [
            f"{too_few} a published Fréchet distance, which uses 50,000. It is biased upwards, so "
            "compare it only at the same counts."
        ]
    if fewest < _ENOUGH_FOR_THE_REST:
        return [f"{too_few} steady scores. Use {_ENOUGH_FOR_THE_REST} or more."]
    return []
