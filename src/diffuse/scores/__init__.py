"""The scores' maths, and the comparison of two sets of images."""
