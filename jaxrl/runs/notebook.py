"""A run as HTML, for a notebook. It needs no widgets, so it also shows in a saved one."""

import base64
import html
import importlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rich.console

_TEXT = '<pre style="line-height:1.3;overflow-x:auto;white-space:pre">{code}</pre>'


def page(summary: Mapping[str, Any], curves: Path) -> str:
    """The closing table, and the picture if there is one."""
    from jaxrl.runs import table

    console = rich.console.Console(file=io.StringIO(), record=True, width=110, force_jupyter=False)
    console.print(table.render(summary))
    text = console.export_html(inline_styles=True, code_format=_TEXT)
    return text + image(curves)


def image(path: Path) -> str:
    """Embedded, so that it outlives the file."""
    if not path.is_file():
        return ""
    picture = base64.b64encode(path.read_bytes()).decode()
    style = "max-width:100%;max-height:360px"
    return f'<img alt="Learning curves" style="{style}" src="data:image/png;base64,{picture}">'


class Bars:
    """One output of a cell, redrawn in place: finished phases, then the present one."""

    def __init__(self) -> None:
        self._display = importlib.import_module("IPython.display")
        self._handle: Any = None
        self._rows: list[str] = []

    def show(self, name: str, share: float | None, note: str) -> None:
        value = "" if share is None else f' value="{share:.3f}"'
        self._present = (
            f'<div><code style="display:inline-block;min-width:7em">{html.escape(name)}</code> '
            f"<progress{value}></progress> {html.escape(note)}</div>"
        )
        self._draw([*self._rows, self._present])

    def end(self, *, keep: bool) -> None:
        self._rows += [self._present] if keep else []
        self._draw(self._rows)

    def say(self, text: str) -> None:
        self._rows.append(_TEXT.format(code=html.escape(text)))
        self._draw(self._rows)

    def _draw(self, rows: list[str]) -> None:
        content = self._display.HTML("".join(rows))
        if self._handle is None:
            self._handle = self._display.display(content, display_id=True)
        else:
            self._handle.update(content)
