"""Unpacks what a release stored, from `fixtures/`."""

import json
import shutil

MADE_IN = "/tmp/released"
# The default is tuned from release to release, and each earlier one stays under another name.
RENAMED = {"release_7ca1773": {"dit": "dit_v1"}}


def unpack(archive, folder):
    """Returns the commands that made its runs, with today's names of their configs."""
    shutil.unpack_archive(archive, folder)
    # A run names its base, autoencoder and data by their absolute paths.
    for path in [*folder.glob("*/model.json"), *folder.glob("*/run.json")]:
        path.write_text(path.read_text().replace(MADE_IN, str(folder)))
    text = (folder / "commands.json").read_text()
    for old, new in RENAMED.get(archive.stem, {}).items():
        text = text.replace(f'"--cfg={old}"', f'"--cfg={new}"')
    return json.loads(text)
