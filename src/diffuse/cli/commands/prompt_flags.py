"""The flags that give prompts."""

import argparse

from diffuse.errors import UserError
from diffuse.utils import files


def add_to(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--prompt", action="append", metavar="TEXT", help="what to draw; it may be given again")
    add("--prompts", metavar="FILE", help="a text file with a prompt on each line")
    add("--negative_prompt", metavar="TEXT", help="guide away from it, not from the empty caption")
    add("--cut_prompts", action="store_true", help="cut a prompt that is too long for the model")


def prompts(args: argparse.Namespace) -> list[str] | None:
    if args.prompt is not None and args.prompts is not None:
        raise UserError("--prompt and --prompts both give the prompts. Keep one.")
    return args.prompt if args.prompts is None else read(args.prompts)


def read(name: str) -> list[str]:
    """Returns the lines of a file that are not blank."""
    path = files.absolute(name)
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {name}. For one prompt, use --prompt=TEXT.")
    text = files.decode_text(path.read_bytes(), name)
    if "\0" in text:
        raise UserError(f"{name} is not plain text. Save it as UTF-8, with a prompt on each line.")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        raise UserError(f"{name} is empty. Write a prompt on each line.")
    return lines
