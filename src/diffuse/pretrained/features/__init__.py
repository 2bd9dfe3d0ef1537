"""The networks whose features the scores compare."""
