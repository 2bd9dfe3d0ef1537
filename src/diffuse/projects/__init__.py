"""Systems that do not generate. Each has its own networks, task and evaluators."""
