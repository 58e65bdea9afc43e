"""The environment contract, its registry, and rollouts."""
