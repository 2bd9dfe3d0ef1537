"""`--bucket` and `--prefix`: numbered run folders in one place."""

import os
import re

from etils import epath

from diffuse.errors import UserError
from diffuse.utils import files


def numbered(bucket: str, prefix: str, workdir: str) -> epath.Path:
    """Returns `bucket/prefix/NNN_<workdir>`. A name that is there already keeps its number."""
    if not bucket:
        raise UserError("--bucket is empty. Give a bucket's name, or a folder such as ./runs.")
    is_bare = "/" not in bucket and not bucket.startswith((".", "~"))
    parent = files.absolute(f"gs://{bucket}" if is_bare else bucket) / prefix.strip("/")
    if workdir.startswith(f"{parent}/"):  # As a sweep's points are.
        return files.absolute(workdir)
    if files.is_remote(workdir):
        raise UserError(f"With --bucket, --workdir is the run's name, and cannot be {workdir}.")
    name = os.path.normpath(workdir).removeprefix("runs/").strip("./~").replace("/", "_")
    if not name:
        raise UserError(f"With --bucket, --workdir is the run's name, and cannot be {workdir!r}.")
    files.check_bucket(parent)
    found = [m for n in files.names_in(parent) if (m := re.fullmatch(r"(\d{3,})_(.+)", n))]
    if known := [match[0] for match in found if match[2] == name]:
        return parent / known[0]
    return parent / f"{max((int(match[1]) for match in found), default=0) + 1:03d}_{name}"
