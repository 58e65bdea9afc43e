"""`python -m jaxrl`, for when the `jaxrl` script is not on the path."""

import sys

from jaxrl.cli.main import script

sys.exit(script())
