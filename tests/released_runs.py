"""Unpacks what a release stored, from `fixtures/`."""

import json
import shutil

# The default is tuned from release to release, and each earlier one stays under another name.
RENAMED = {"dit": "dit_v1"}


def unpack(archive, folder):
    """Returns the commands that made its runs, with today's names of their configs."""
    shutil.unpack_archive(archive, folder)
    text = (folder / "commands.json").read_text()
    for old, new in RENAMED.items():
        text = text.replace(f'"--cfg={old}"', f'"--cfg={new}"')
    return json.loads(text)
