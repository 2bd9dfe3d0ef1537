"""DetCon-B (arXiv 2103.10957)."""
