"""Process-wide settings that make JAX fast. Commands apply them before any work."""

import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator

from diffuse.utils import files

# Parameters of glibc's mallopt, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8


def keep_freed_memory() -> None:
    """Stops glibc from returning large buffers to the system after every step.

    XLA's CPU backend allocates its scratch space anew on each call, and faulting those pages in
    again costs as much as a third of a small model's step.

    Call it before any thread starts. That thread would open a second arena, which glibc then also
    hands to XLA's threads. So it cannot wait for JAX to name its backend.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if has_accelerator and os.environ.get("JAX_PLATFORMS") != "cpu":
        return
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_TOP_PAD, 2**24)
    # Only the main arena can grow past 64 MiB without mapping and unmapping.
    mallopt(_ARENA_MAX, 1)


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """Spares the garbage collector the objects that imports make, now and from now on."""
    if "diffuse.training" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def usable_cores() -> int:
    """Fewer than the machine has under `taskset`, Slurm or a sweep."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def add_xla_flag(name: str, value: object) -> None:
    """Sets a flag unless the user has. XLA reads its flags when JAX first computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    if f"--{name}" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def is_deterministic() -> bool:
    """Says whether XLA is set to give the same bits on every run on a GPU."""
    return "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")


def quieten_libraries() -> None:
    """Leaves XLA and TensorFlow only their fatal messages. They read these as they load."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It announces itself at any level.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # JAX needs that memory.


def configure() -> None:
    """Turns on the persistent compilation cache and, on a CPU, wide vectors and memory reuse.

    Commands and the trainer call it, and `diffuse.load` does not. To sample faster, call it
    yourself before JAX computes.
    It may be called again, and then follows the flags that have been set since.
    """
    quieten_libraries()
    add_xla_flag("xla_cpu_prefer_vector_width", 512)
    keep_freed_memory()
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        # XLA cuts a CPU's loops into as many parts as it has cores, and its key leaves that out.
        folder = files.cache_dir("compiled") / f"{usable_cores()}-cores"
        jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
        # Even the smallest program loads several times faster than it compiles.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # On several devices, cuDNN's attention puts an address in the key, which never repeats.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if is_deterministic():
        # The cache would also hand on kernels that an earlier run chose by timing them.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
