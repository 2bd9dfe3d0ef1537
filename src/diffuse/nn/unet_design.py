"""The choices in which one project's U-Net differs from another's."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class UNetDesign:
    """The defaults are EDM's. `diffuse import` sets those of diffusers' `UNet2DModel`.

    Attributes:
        divisor, middle_divisor: What each residual sum is divided by.
        groups, epsilon: Of the norms. By default at most 32 groups, of at least 4 channels.
        head_size: Channels of an attention head. By default there is one head.
        scale_shift: The time scales and shifts a block's second norm, and is not added before it
            (arXiv 2105.05233, Section 3.1).
        decoder_attention_levels: Levels at which every decoder block attends. By default the last
            block does, at the encoder's `attention_levels`.
        down_convolutions, up_convolutions: Levels that a single convolution enters or leaves, in
            place of a block.
        down_padding: Zeros above and to the left of such a strided convolution: 0 or 1.
        project_resampled: Whether a block that resamples has a layer on its shortcut.
        middle_blocks, middle_attention: The blocks between encoder and decoder, and whether the
            first attends.
        middle_groups: Groups of the norm before that attention, if not `groups`. 0 is no norm.
        cosines_first, time_shift: The time's waves. Of n, frequency i is 10000^(−i/(n − shift)).
        embedding_width: Of the time, if not four times the network's width.
        class_table: Adds a table's row to the finished time embedding. It starts at zero.
        centre_input: Maps the input x to 2x − 1.
    """

    divisor: float = math.sqrt(2)
    middle_divisor: float = math.sqrt(2)
    groups: int | None = None
    epsilon: float = 1e-6
    head_size: int | None = None
    scale_shift: bool = False
    decoder_attention_levels: tuple[int, ...] | None = None
    down_convolutions: tuple[int, ...] = ()
    up_convolutions: tuple[int, ...] = ()
    down_padding: int = 1
    project_resampled: bool = True
    middle_blocks: int = 2
    middle_attention: bool = True
    middle_groups: int | None = None
    cosines_first: bool = False
    time_shift: float = 1
    embedding_width: int | None = None
    class_table: bool = False
    centre_input: bool = False
