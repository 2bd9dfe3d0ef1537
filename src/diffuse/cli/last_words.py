"""Shows what native code printed to the log just before it ended the process.

Such a process runs no more Python, so a small shell outside it watches for its end.
"""

import contextlib
import os
import subprocess
from typing import IO

# It reads a line if all went well, and the end of its pipe if the process died. It leaves out
# indented lines, which are stack frames. In the background, it is no child of this process.
_WATCHER = """
exec 3<&0 4<&1 >&2
(read -r _ <&3 || {
  words=$(grep -av -e '^ ' -e '^$' <&4 | tail -n 20)
  [ -z "$words" ] || printf 'error: The process ended abruptly. Its last words:\\n%s\\n' "$words"
}) &
"""


class Watcher:
    """Watches one log file until it is closed."""

    def __init__(self, log: str | os.PathLike[str], terminal: IO[str]) -> None:
        # The shell shares this descriptor's position, and reads on from there.
        self._unread = open(log, "rb", buffering=0)  # noqa: SIM115
        self.forget()
        theirs, ours = os.pipe()
        self._pipe = open(ours, "wb", buffering=0)  # noqa: SIM115
        with open(theirs, "rb") as pipe, contextlib.suppress(OSError):  # There may be no shell.
            # In a session of its own, it gets no Ctrl-C.
            streams = {"stdin": pipe, "stdout": self._unread, "stderr": terminal}
            subprocess.run(_WATCHER, shell=True, start_new_session=True, **streams)  # type: ignore[call-overload]

    def forget(self) -> None:
        """The process has outlived all that is in the log so far."""
        self._unread.seek(0, os.SEEK_END)

    def close(self) -> None:
        with self._unread, self._pipe, contextlib.suppress(OSError, ValueError):
            self._pipe.write(b"\n")
