"""No output replaces a file of another kind."""

import io
import os
import zipfile

import pytest

from dnnjit import Error, cache
from dnnjit.interop.miopen import problems
from tests.cli.commands import CONV, RELU

OUTPUTS = {
    "model.bundle": lambda path: ("warm", "--bundle", path),
    "chart.svg": lambda path: ("bench --seconds 0", "--chart", path),
    "launches.json": lambda path: ("inspect", "--dump", path.parent),
}


def archive():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as file:
        file.writestr("code/main.py", "pass")
    return packed.getvalue()


def test_a_forgotten_name_does_not_cost_the_first_graph(cli, tmp_path):
    texts = {tmp_path / f"{at}.json": problems(line)[0].graph.to_json() for at, line in enumerate((CONV, RELU))}
    for path, text in texts.items():
        path.write_text(text)
    assert "0.json exists and is not a bundle" in cli("warm --bundle", *texts, status=2).err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == texts


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_replaces_only_its_own_kind(cli, lines, tmp_path, name):
    command = (*OUTPUTS[name](path := tmp_path / name), lines(RELU))
    for other in (b"notes", b'{"version": 1}', b"<svg/>", archive(), problems(RELU)[0].graph.serialize()):
        path.write_bytes(other)
        assert "is left alone" in cli(*command, status=2).err
        assert path.read_bytes() == other
    path.write_bytes(b"")
    cli(*command)
    own = path.read_bytes()
    for old in (own, own[:-30]):
        path.write_bytes(old)
        cli(*command)
        assert path.read_bytes() == own


def test_write_bundle_spares_other_files_and_what_is_no_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to("notes")
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path.iterdir():
        with pytest.raises(Error, match="is not a bundle"):
            cache.write_bundle(path, {"a": b"b"})
    assert (tmp_path / "link").read_text() == "mine" and (tmp_path / "pipe").is_fifo()
