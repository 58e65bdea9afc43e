"""The parts of `compare.py`. Workers run in the peers' environments, so this imports nothing."""
