"""One module for each `diffuse` command, with `add_arguments(parser)` and `run(args)`."""
