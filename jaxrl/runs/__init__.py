"""Recipes, the stage runner, checkpoints and reports."""
