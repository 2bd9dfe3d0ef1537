"""`sources.random_fields.spectrum` is public under this name too."""
