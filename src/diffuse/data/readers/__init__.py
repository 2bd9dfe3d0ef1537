"""A module for each way that examples are stored. `opening` lists them by file ending.

A reader gives a dict of arrays to `arrays.to_dataset`, or encoded files to
`image_files.to_dataset`. Those check the values, and crop and scale them.
"""
