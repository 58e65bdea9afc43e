"""Scores with honest intervals."""
