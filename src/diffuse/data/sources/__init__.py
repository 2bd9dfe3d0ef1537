"""One module for each way that images are stored."""
