"""The line that counts kernels."""

import pytest

from dnnjit.cache import progress


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"), [(True, -1, True), (False, -1, False), (True, 60, False)]
)
def test_it_shows_only_on_a_terminal_after_a_while(is_terminal, patience, is_shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert list(progress.with_progress([b"a", b"b"], 2)) == [b"a", b"b"]
    lines = [line.strip() for line in capsys.readouterr().err.split("\r")[1:]]
    assert lines == ["dnnjit: compiled 1 of 2 kernels", "dnnjit: compiled 2 of 2 kernels", "", ""] * is_shown
