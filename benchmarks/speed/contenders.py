"""Who is measured: a library, and a way of running it."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Contender:
    """A worker module and its switches.

    Attributes:
        environment: "jaxrl" for this interpreter, or a key of `peers.requirements`.
        worker: A module of this package, or "command" for the `jaxrl` command.
        role: Ratios are to the fastest "peer", which is a library as shipped. A "helped" peer has
            been given something that it does not ship with.
        warm: An unrecorded run of another seed fills its compilation cache first.
    """

    environment: str
    worker: str
    role: Literal["ours", "peer", "helped"]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    warm: bool = False


CONTENDERS = {
    "jaxrl": Contender("jaxrl", "run_jaxrl", "ours", {"setup": True}),
    "jaxrl-no-setup": Contender("jaxrl", "run_jaxrl", "ours", {"setup": False}),
    "jaxrl-warm": Contender("jaxrl", "run_jaxrl", "ours", {"setup": True}, warm=True),
    "command": Contender("jaxrl", "command", "ours"),
    "command-warm": Contender("jaxrl", "command", "ours", warm=True),
    "rejax": Contender("rejax", "run_rejax", "peer"),
    "rejax-sharded": Contender("rejax", "run_rejax", "helped", {"shard": True}),
    "rejax-warm": Contender("rejax", "run_rejax", "helped", {"cache": True}, warm=True),
    "flax": Contender("rejax", "run_flax", "peer"),
    "sb3": Contender("torch", "run_sb3", "peer", {"threads": 1}),
    "sb3-threads": Contender("torch", "run_sb3", "peer"),
    "torch": Contender("torch", "run_torch", "peer", {"threads": 1}),
    "torch-threads": Contender("torch", "run_torch", "peer"),
}
