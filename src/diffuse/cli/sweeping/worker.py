"""A point's process. It trains and then evaluates, so that it loads the libraries once."""

import json
import os
import signal
import stat
import sys
import threading
from collections.abc import Sequence

from diffuse.cli.main import main
from diffuse.utils import runtime


def command(stages: Sequence[Sequence[str]]) -> list[str]:
    """Returns the command that runs the launcher with each list of arguments in turn."""
    # A point may name classes from modules beside the sweep file, which are on this path.
    order = {"stages": stages, "path": sys.path, "program": sys.argv[0]}
    return [sys.executable, "-P", "-u", "-m", __name__, json.dumps(order)]


def _main() -> int:
    # Slurm warns every process of a job with this signal, and it is meant for the parent.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    runtime.keep_freed_memory()
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    order = json.loads(sys.argv[1])
    sys.path[:], sys.argv[0] = order["path"], order["program"]
    for arguments in order["stages"]:
        if status := main(["train", *arguments]):
            return status
    return 0


def _stop_with_parent() -> None:
    """The launcher holds the other end of stdin, which closes however the launcher ends."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(_main())
