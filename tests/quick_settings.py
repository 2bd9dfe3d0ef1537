"""Settings for the tests and all that they start. They must be made before JAX is imported.

The tests' models are so small that compiling them takes longer than running them.
"""

import atexit
import gc
import importlib.metadata
import os
import shutil
import sys
import tempfile

from diffuse.utils import runtime


def apply():
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        # The older emitters, which later releases lack, compile in under half the time.
        runtime.add_xla_flag("xla_cpu_use_fusion_emitters", "false")
        runtime.add_xla_flag("xla_cpu_parallel_codegen_split_count", 1)

    # Every process shares every program, and none goes in the user's cache.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="compiled-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    runtime.configure()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(20_000)  # Tracing makes objects by the million.
