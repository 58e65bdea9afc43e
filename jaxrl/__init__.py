"""Clone a rule, an expert or a log, then beat it."""
