"""The scripts behind the figures in docs/. README.md lists them."""
