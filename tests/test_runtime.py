"""The process-wide settings."""

import os
import subprocess
import sys

PROGRAM = """
import os, jax
from diffuse.utils import runtime

for cores in ({0}, {0, 1}, {5}):
    os.sched_getaffinity = lambda _: cores
    jax.config.update("jax_compilation_cache_dir", None)
    runtime.configure()
    print(jax.config.jax_compilation_cache_dir)
"""


def test_a_program_compiled_for_one_core_is_not_handed_to_two():
    found = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    one, two, another_one = found.splitlines()
    assert one == another_one != two
    assert one.startswith(os.environ["DIFFUSE_CACHE"])
