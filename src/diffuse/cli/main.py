"""The `diffuse` command. It imports only the chosen command, so that it starts quickly."""

import argparse
import faulthandler
import gc
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from diffuse.errors import UserError, outcome, suggest
from diffuse.utils import signals

_COMMANDS = {
    "train": "Train, evaluate or sweep a config.",
    "sample": "Generate samples from a trained model.",
    "edit": "Inpaint, redraw or upscale images with a trained model.",
    "restore": "Sample what may have given a measurement, such as a blurred image or a scan.",
    "forecast": "Roll out an ensemble of forecasts from the frames of a recording.",
    "likelihood": "Give the bits per dimension of images under a trained model.",
    "score": "Compare two sets of images.",
    "prepare": "Decode, crop and optionally encode a data set once.",
    "import": "Read a diffusers pipeline, or a checkpoint of a paper's code.",
    "export": "Write a model and its card as a folder, for diffuse, diffusers or ONNX.",
    "report": "Write report.html for a run, a sweep, or a folder of them.",
}
# The others configure JAX themselves, when they have its flags or find that they need it.
_USE_JAX = ("sample", "edit", "restore", "forecast", "likelihood", "score", "import", "export")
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
        return signals.interruptible(lambda: _run(arguments[0], arguments[1:]))
    except Exception as error:
        if not (expected := outcome(error)):
            raise
    status, message = expected
    # Not through `progress`, whose imports would come before Ctrl-C has its handler.
    print(message, file=sys.stderr, flush=True)
    return status


def _run(name: str, arguments: list[str]) -> int:
    if name not in _COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
    with signals.exiting_at_ctrl_c():
        _allow_bytecode()
        from diffuse.utils import progress, runtime

        runtime.quieten_libraries()
        gc.set_threshold(20_000)  # Importing and tracing make objects by the million.
        if not faulthandler.is_enabled():  # A segmentation fault prints nothing otherwise.
            faulthandler.enable(2, all_threads=False)
        # `import` is a keyword, so no module can have that name.
        module_name = "import_" if name == "import" else name
        command = importlib.import_module(f"diffuse.cli.commands.{module_name}")
        args = _parse(name, command, arguments)
        if name in _USE_JAX:
            runtime.configure()
    with progress.plain_warnings():
        return command.run(args) or 0


def _parse(name: str, command: ModuleType, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"diffuse {name}", description=_COMMANDS[name], allow_abbrev=False
    )
    command.add_arguments(parser)
    if not getattr(command, "TAKES_OPEN_FLAGS", False):
        return parser.parse_args(arguments)
    args, open_flags = parser.parse_known_args(arguments)
    args.open_flags, args.argv = open_flags, arguments
    return args


def _allow_bytecode() -> None:
    """Keeps a second start quick where nothing has compiled the libraries, or ever would.

    uv leaves that to Python, which many container images tell to write no bytecode. It then goes
    to a folder of the environment, and so never beside the user's files.
    """
    library = importlib.util.find_spec("kauldron")
    if sys.dont_write_bytecode and library and not os.path.exists(library.cached or ""):
        sys.pycache_prefix = sys.pycache_prefix or os.path.join(sys.prefix, "pycache")
        sys.dont_write_bytecode = False
