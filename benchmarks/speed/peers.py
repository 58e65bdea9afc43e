"""The peers' virtual environments."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from .processes import inherited

# An installed plugin, and the extra of JAX that brings it.
ACCELERATOR_EXTRAS = {"jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13", "libtpu": "tpu"}

# The packages whose versions are recorded.
RECORDED = {
    "jaxrl": ("jaxrl", "jax", "flax", "optax", "gymnax"),
    "rejax": ("rejax", "jax", "flax", "optax", "gymnax"),
    "torch": ("stable_baselines3", "sb3_contrib", "torch", "gymnasium"),
}
# What a run imports late.
IMPORTED_LATE = {
    "jaxrl": ("jaxrl.cli.main", "jaxrl.runs.training", "orbax.checkpoint", "matplotlib.figure"),
    "torch": ("torch._dynamo",),
}


def requirements(environment: str) -> list[str]:
    if environment == "torch":
        return ["stable-baselines3", "sb3-contrib", "torch==2.13.0"]
    installed = {dist.name.lower().replace("_", "-") for dist in metadata.distributions()}
    extras = "".join(
        f"[{extra}]" for name, extra in ACCELERATOR_EXTRAS.items() if name in installed
    )
    return [
        "rejax==0.1.3",
        "gymnax==0.0.9",  # Rejax does not run on gymnax 1
        f"jax{extras}=={metadata.version('jax')}",
        *(f"{name}=={metadata.version(name)}" for name in ("jaxlib", "flax", "optax")),
    ]


def interpreter(environment: str, folder: Path) -> Path:
    """The environment's Python, installed first unless it already has what is wanted."""
    if environment == "jaxrl":
        return Path(sys.executable)
    home = folder.absolute() / environment
    python, stamp = home / "bin" / "python", home / "requirements.txt"
    wanted = "\n".join(requirements(environment))
    if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
        print(f"Installing {', '.join(wanted.split())} in {home}", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted.split()], check=True)
        stamp.write_text(wanted, encoding="utf-8")
    return python


def versions(environment: str, python: Path) -> dict[str, str]:
    """Also imports each package, so that no timed run is the first to read and byte-compile it."""
    names = RECORDED[environment]
    modules = ", ".join(names + IMPORTED_LATE.get(environment, ()))
    program = (
        f"import json, importlib.metadata as m, {modules};"
        f"print(json.dumps({{name: m.version(name) for name in {names}}}))"
    )
    printed = subprocess.check_output([python, "-c", program], env=inherited())
    return json.loads(printed.splitlines()[-1])
