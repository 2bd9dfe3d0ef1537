"""Kernels in the forms that XLA's CPU backend runs fastest, in their gradients too.

Each gives the plain formula's result, up to rounding. Nothing here changes what a network is.
"""
