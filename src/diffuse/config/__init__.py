"""Finding, loading, overriding and checking konfig configs. It never loads the trainer."""
