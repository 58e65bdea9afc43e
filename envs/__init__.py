"""The environments that ship with jaxrl."""
