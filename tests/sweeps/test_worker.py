import json
import os
import platform
import subprocess
import sys

import pytest

# The stage allocates from a thread, as XLA does, and then lists glibc's arenas on stderr.
PROGRAM = """
import ctypes, threading
from diffuse.utils import runtime
from diffuse.cli import workers

def stage(arguments):
    runtime.keep_freed_memory()
    thread = threading.Thread(target=bytearray, args=(10**6,))
    thread.start()
    thread.join()
    ctypes.CDLL(None).malloc_stats()

workers.main = stage
workers._main()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_points_threads_share_the_one_arena_that_keeps_its_memory():
    order = json.dumps({"stages": [[]], "path": sys.path, "program": "diffuse"})
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, order],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    ) as process:
        assert process.stderr.read().count("Arena ") == 1
