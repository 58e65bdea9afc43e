"""One module per algorithm, each a pure `init` and `update`."""
