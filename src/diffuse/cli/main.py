"""The `diffuse` command. It imports only the chosen command, so that it starts quickly."""

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

from diffuse.cli import bytecode, interrupts
from diffuse.errors import RunFailure, UserError, is_out_of_memory, suggest

_COMMANDS = {
    "train": "Train, evaluate or sweep a config.",
    "sample": "Draw images from a trained model.",
    "edit": "Inpaint, redraw or upscale images with a trained model.",
    "likelihood": "Give the bits per dimension of images under a trained model.",
    "score": "Compare two sets of images.",
    "prepare": "Decode, crop and optionally encode a data set once.",
    "import": "Read a diffusers pipeline, or a checkpoint of a paper's code.",
    "export": "Write a model and its card as a folder, for diffuse or for diffusers.",
    "report": "Write report.html for a run, a sweep, or a folder of them.",
}
_USAGE = "\n".join(
    ["usage: diffuse COMMAND [--help] ...", ""]
    + [f"  {name:<12}{summary}" for name, summary in _COMMANDS.items()]
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status: 0 done, 2 bad input, else another value."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE)
        return 0 if arguments else 2
    try:
        return interrupts.guarded(lambda: _run(arguments[0], arguments[1:]))
    except UserError as error:
        status, message = 2, str(error)
    except (RunFailure, OSError) as error:
        status, message = 1, str(error)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:300].rstrip(".") or "no size is known"
        status, message = 2, f"Memory ran out ({cause}). Lower the batch size or the image size."
    # Not through `progress`, whose imports would come before Ctrl-C is in hand.
    print(f"error: {message}", file=sys.stderr, flush=True)
    return status


def _run(name: str, arguments: list[str]) -> int:
    if name not in _COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
    from diffuse.utils import progress, runtime

    runtime.quieten_tensorflow()
    gc.set_threshold(20_000)  # Importing and tracing make objects by the million.
    # `import` is a keyword, so no module can have that name.
    module_name = "import_" if name == "import" else name
    command = importlib.import_module(f"diffuse.cli.commands.{module_name}")
    parser = argparse.ArgumentParser(
        prog=f"diffuse {name}", description=_COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    if getattr(command, "TAKES_OPEN_FLAGS", False):
        args, open_flags = parser.parse_known_args(arguments)
        args.open_flags, args.argv = open_flags, arguments
    else:
        args = parser.parse_args(arguments)
    with progress.plain_warnings():
        status = command.run(args) or 0
    bytecode.keep_for_libraries()
    return status
