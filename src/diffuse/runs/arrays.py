"""Finds the arrays of a checkpoint for Orbax to read."""

import asyncio
import concurrent.futures
import contextlib
import os
import tempfile
from collections.abc import Iterator

from etils import epath

from diffuse import files


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """Yields the folder of the Orbax tree.

    Below a name such as `Projects [2026]`, release 7ca1773 wrote every array and no index of them.
    That index is built in a temporary folder, so the checkpoint stays as it is.
    """
    from orbax.checkpoint import type_handlers  # It takes seconds to load.

    tree = checkpoint / "default"
    if files.is_remote(tree) or type_handlers.is_ocdbt_checkpoint(tree):
        yield tree
        return
    with tempfile.TemporaryDirectory() as name:
        view = files.absolute(name)
        for part in files.names_in(tree):
            os.symlink(tree / part, view / part)
        merge = type_handlers.merge_ocdbt_per_process_files(
            view, type_handlers.get_ts_context(), use_zarr3=False
        )
        # A notebook's own thread runs an event loop already.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, merge).result()
        yield view
