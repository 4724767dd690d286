"""Unpacking the projects that earlier releases stored: see make_version_1.py and its like."""

import functools
import io
import lzma
import tarfile
from pathlib import Path

from matplotlib.figure import Figure


@functools.cache
def _archive(version):
    return lzma.decompress(Path(__file__).with_name(f"version_{version}.tar.xz").read_bytes())


def enter(version, monkeypatch, *runs):
    """Work in a copy of that project, with its own ledger and only these folders of runs/."""

    def is_wanted(member):
        folders = Path(member.name).parts[1:3]
        return len(folders) < 2 or folders[0] != "runs" or folders[1] in runs

    with tarfile.open(fileobj=io.BytesIO(_archive(version))) as archive:
        archive.extractall(members=filter(is_wanted, archive), filter="data")
    monkeypatch.chdir("project")
    monkeypatch.delenv("HELDOUT_LEDGER")
    # Plots are still drawn from the stored numbers, but rendering them would take half the time.
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **options: file.write("<svg/>"))
