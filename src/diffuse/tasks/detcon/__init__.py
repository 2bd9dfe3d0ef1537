"""DetCon-B (arXiv 2103.10957)."""

from diffuse.tasks.detcon.loss import detcon_loss
from diffuse.tasks.detcon.task import DetCon
from diffuse.tasks.detcon.views import View

__all__ = ["DetCon", "View", "detcon_loss"]
