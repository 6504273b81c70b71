import json
from dataclasses import dataclass

import pytest

from dnnjit.cli import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and checks its exit status. A string is split into words; a path is not."""

    def run(*parts, status=0):
        words = [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]
        done = Done(main(words), *capsys.readouterr())
        assert done.status == status, done.out + done.err
        return done

    return run


@pytest.fixture
def lines(tmp_path):
    """Writes MIOpenDriver commands into a file."""

    def write(*commands, name="lines.txt"):
        (tmp_path / name).write_text("".join(f"./bin/MIOpenDriver {command}\n" for command in commands))
        return tmp_path / name

    return write


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
