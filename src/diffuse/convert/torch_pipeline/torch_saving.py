"""diffusers saves configs and weights, but not the code that reads them."""

import pathlib
from typing import Any

from diffusers.configuration_utils import ConfigMixin


class SavesItsCode(ConfigMixin):
    """Writes this file beside the config, so that a saved copy loads anywhere."""

    # Read at once: diffusers runs a copy of this file, which the next load may replace.
    code_file, code = pathlib.Path(__file__).name, pathlib.Path(__file__).read_bytes()

    def save_config(self, save_directory: str, **options: Any) -> None:
        super().save_config(save_directory, **options)
        pathlib.Path(save_directory, self.code_file).write_bytes(self.code)
