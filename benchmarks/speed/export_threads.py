"""Save the classic moderation environment's tables, for peers that cannot import jaxrl."""

import dataclasses
import json
import sys

import numpy as np

import jaxrl

if __name__ == "__main__":
    path, options = sys.argv[1:]
    _, threads = jaxrl.make(**json.loads(options))
    np.savez(path, **{f.name: getattr(threads, f.name) for f in dataclasses.fields(threads)})
