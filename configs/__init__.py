"""The recipes that ship with jaxrl."""
