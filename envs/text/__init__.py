"""Text features shared by the environments."""
