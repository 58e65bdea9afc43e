import json

import pytest

from jaxrl.cli.main import main


@pytest.fixture
def write(tmp_path):
    """Saves text, or anything else as JSON, and returns the path."""

    def write(name, content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `jaxrl fraud ...` in an empty folder. It returns the output, or a refusal's message."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        found = main(["fraud", *map(str, arguments)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return command
