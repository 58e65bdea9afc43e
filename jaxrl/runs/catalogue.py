"""Finding and reading recipe files. It imports nothing heavy."""

import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from jaxrl.core.errors import UserError, suggest


def shipped() -> dict[str, Path]:
    folder = Path(str(resources.files("jaxrl_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def find(recipe: str | Path) -> Path:
    """The file for a shipped recipe's name or a path."""
    if str(recipe) in shipped():
        return shipped()[str(recipe)]
    path = Path(recipe).expanduser()
    if not path.is_file():
        hint = "" if path.suffix == ".toml" else f" {suggest(str(recipe), shipped())}"
        raise UserError(f"'{recipe}' is neither a shipped recipe nor a file.{hint}")
    return path


def read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from None
