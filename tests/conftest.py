import gc
import os
import sys

import pytest
from hypothesis import settings

from tests import shortcuts

# Set before torch is imported, and inherited by every process that a test starts.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", CUDA_VISIBLE_DEVICES="")
for inherited in ("MAKELEVEL", "MAKEFLAGS", "ARGS"):  # from `make test`
    os.environ.pop(inherited, None)
# Or each of the processes that the tests start would compile all of heldout again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection():
    gc.disable()  # collecting imports torch and Lightning, whose objects all stay


def pytest_collection_finish():
    shortcuts.take()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in an empty project of its own, with its own ledger."""
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HELDOUT_LEDGER", str(tmp_path / "test-ledger.jsonl"))
    monkeypatch.delenv("WANDB_DIR", raising=False)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / ".wandb-data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path
