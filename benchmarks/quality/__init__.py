"""How good the samples are, and how soon."""
