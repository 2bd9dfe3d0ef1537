"""The text encoder, and the cache of its output."""
