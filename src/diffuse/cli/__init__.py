"""The commands, and everything around a run that is not the training itself."""
