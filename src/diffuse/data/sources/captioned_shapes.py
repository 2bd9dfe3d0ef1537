"""Moved to `diffuse.data.generated.captioned_shapes`."""

from diffuse.data.generated.captioned_shapes import COLOURS as COLOURS
from diffuse.data.generated.captioned_shapes import NAME as NAME
from diffuse.data.generated.captioned_shapes import PLACES as PLACES
from diffuse.data.generated.captioned_shapes import RADII as RADII
from diffuse.data.generated.captioned_shapes import SHAPES as SHAPES
from diffuse.data.generated.captioned_shapes import Combination as Combination
from diffuse.data.generated.captioned_shapes import combinations as combinations
from diffuse.data.generated.captioned_shapes import coverage as coverage
