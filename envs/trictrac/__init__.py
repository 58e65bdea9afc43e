"""Trictrac: the rule-book game, its baselines and a terminal to play in."""
