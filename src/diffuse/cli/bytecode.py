"""Compiles the libraries that a command has loaded, where nothing else would.

pip compiles a library as it installs it. uv leaves that to Python, which many container images
tell to write no bytecode. Every start would then compile thousands of modules again.
"""

import compileall
import os
import sys
import sysconfig
import warnings


def keep_for_libraries() -> None:
    """Like an installer, it writes only among the environment's packages."""
    folder = os.path.join(sysconfig.get_path("purelib"), "")
    if not sys.dont_write_bytecode or not os.access(folder, os.W_OK):
        return
    with warnings.catch_warnings(action="ignore"):
        for module in list(sys.modules.values()):
            source = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(source, str) and source.startswith(folder):
                compileall.compile_file(source, quiet=2)
