"""Moved to `nn.cpu.matmul`."""

from diffuse.nn.cpu.matmul import has_bfloat16_units as has_bfloat16_units
from diffuse.nn.cpu.matmul import in_bfloat16 as in_bfloat16
