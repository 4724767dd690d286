import pytest


@pytest.fixture(autouse=True)
def untracked(monkeypatch):
    """No test here reads what W&B records, which takes time even offline."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
