"""`diffuse prepare`: decodes, crops and optionally encodes a data set once."""

import argparse
import re
from typing import TYPE_CHECKING, Any

from diffuse.cli import data_flags
from diffuse.errors import UserError
from diffuse.utils.progress import say

if TYPE_CHECKING:
    from diffuse.data import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="anything that aux.data takes: a folder, an archive, a file or a name")
    add("out", help="a new folder for shards, or a .npz")
    add("--image_size", type=_size, help="SIDE, HxW or a volume's DxHxW (default: as stored)")
    add("--channels", type=_count, help="1 or 3 (default: from the data)")
    add("--split", default="train", help="train, val, test or all (default: train)")
    add("--on_error", choices=("stop", "skip"), default="stop", help="at an unreadable image")
    add("--label_column", help="the column that gives classes, or folders, or none")
    add("--white", type=float, help="the stored value that becomes white, such as 4095")
    add("--all_images", action="store_true", help="read files named like masks as examples too")
    add(
        "--turn_masks",
        type=_boolean,
        help="True if masks and sources need their image's EXIF orientation",
    )
    add("--normalise", type=_boolean, help="True scales each volume to mean 0 and std 1")
    add("--masks", help="store these masks: data, grid:N or felzenszwalb[:SCALE:MIN_SIZE]")
    add("--class_maps", action="store_true", help="store the data's masks for paired:masks")
    add("--floats", action="store_true", help="store float32 in the data's own units, for fields")
    add("--source_column", help="a table's column of paired images (default: conditioning_image)")
    add("--vector_columns", default=(), help="a table's numeric columns to store, as in mass,spin")
    add("--extra_fields", default="", help="other arrays or numeric columns to store, by name")
    add("--caption_column", help="a table's column of captions (default: text or caption)")
    add("--caption_template", help="for images without a caption, as in 'a photo of {}'")
    add("--no_captions", action="store_true", help="leave out the data's captions")
    add("--codec", help="store this autoencoder's latents: a folder or hub name")
    add("--features", help="store this DINOv2's patch tokens, for REPA: NAME_OR_FOLDER[@PIXELS]")
    add("--text_encoder", help="store this T5's tokens for the captions: a folder or hub name")
    add("--max_tokens", type=_count, help="with it, cut captions to this many (default: 32)")
    add("--keep_pixels", action="store_true", help="store the pixels beside the latents")
    add("--no_flips", action="store_true", help="do not also encode the mirrored images")
    add("--batch_size", type=_count, default=32, help="images encoded at once (default: 32)")
    add("--num_workers", type=_count, help="threads that decode (default: one for each core)")
    data_flags.add_to(parser, "what the file says, or else images")


def run(args: argparse.Namespace) -> None:
    from diffuse import data, kinds
    from diffuse.data.opening import stored_extra_fields
    from diffuse.data.stated_kind import stated_kind
    from diffuse.utils import files

    out = files.absolute(args.out)
    if out == files.absolute(args.source):
        raise UserError("SOURCE and OUT are the same. Choose another place for the result.")
    if out.suffix.lower() in (".npy", ".zip", ".tar", ".parquet", ".png"):
        raise UserError(f"Cannot write a {out.suffix}. Name a folder for shards, or a .npz.")
    fields = {*stored_extra_fields(args.source), *["mask"] * args.class_maps}
    fields |= {name.strip() for name in args.extra_fields.split(",")} - {""}
    fields |= {"source"} if args.source_column else set()
    fields |= {"vector"} if args.vector_columns else set()
    if args.caption_column or args.caption_template or args.text_encoder:
        if args.no_captions:
            raise UserError(
                "--no_captions cannot go with the other flags for captions. Choose one."
            )
        fields.add("text")
    elif args.no_captions:
        fields.discard("text")
    kind, stated = kinds.named(args.kind or "images"), stated_kind(args.source)
    if stated and (not args.kind or type(stated) is type(kind)):  # It has the channels' names.
        kind = kinds.Series() if args.length and stated == kinds.Points() else stated
    networks = _open_networks(args)
    dataset = data.open_dataset(
        args.source,
        kind=kind,
        image_size=args.image_size,
        channels=args.channels,
        split=args.split,
        on_error=args.on_error,
        masks=args.masks,
        floats=args.floats,
        extra_fields=sorted(fields),
        source_column=args.source_column,
        vector_columns=args.vector_columns,
        caption_column=args.caption_column,
        caption_template=args.caption_template,
        label_column=args.label_column,
        white=args.white,
        all_images=args.all_images,
        turn_masks=args.turn_masks,
        normalise=args.normalise,
        **data_flags.given(args),
    )
    prepared = data.prepare(
        dataset,
        out,
        keep_pixels=args.keep_pixels or None,
        flips=not args.no_flips,
        batch_size=args.batch_size,
        num_workers=args.num_workers,
        **networks,
    )
    say(f"{args.out} holds {_summary(prepared)}; {dataset.info.skipped} skipped.")


def _open_networks(args: argparse.Namespace) -> dict[str, Any]:
    """Runs before the data is opened, so that a mistyped name does not wait for a long check."""
    networks: dict[str, Any] = {}
    if args.codec not in (None, "pixels"):
        from diffuse.models.autoencoders import open_codec
        from diffuse.models.serialising import describe

        codec = open_codec(args.codec)
        networks |= {"codec": codec, "codec_description": describe(codec)}
    if args.features:
        from diffuse.pretrained.dinov2 import PatchTokens

        features = PatchTokens(args.features)
        _ = features.shape
        networks |= {"features": features, "features_name": features.name}
    if args.text_encoder:
        from diffuse.conditions import Text

        limit = {} if args.max_tokens is None else {"max_tokens": args.max_tokens}
        networks["text"] = Text(encoder=args.text_encoder, **limit)
        networks["text"].opened()
    elif args.max_tokens:
        raise UserError("--max_tokens needs --text_encoder. Captions themselves are stored whole.")
    if networks:
        from diffuse.utils import runtime

        runtime.configure()
    return networks


def _summary(dataset: "Dataset") -> str:
    from diffuse.data import captions

    info = dataset.info
    classes = f"in {len(info.class_names)} classes" if info.class_names else "without labels"
    arrays = [
        f"{field} {'x'.join(map(str, values.shape))}".strip()
        for field, values in dataset[0].items()
        if field not in ("label", "text")
    ]
    if dataset.captions:
        arrays.append(captions.summary(dataset.captions))
    return f"{len(dataset):,} examples {classes} ({', '.join(arrays)})"


def _count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return text.lower() == "true"


def _size(text: str) -> int | tuple[int, ...]:
    sides = tuple(map(_count, re.split("[x,]", text)))
    return sides if sides[1:] else sides[0]
