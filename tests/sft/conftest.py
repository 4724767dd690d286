import shutil

import pytest

from tests.sft.samples import write_project


@pytest.fixture(scope="session")
def sft_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        (folder / "pyproject.toml").touch()
        write_project()
    return folder


@pytest.fixture
def tiny(sft_folder, project, monkeypatch):
    """The sample data and the tiny model, in this test's project, where W&B records nothing."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(sft_folder / "tiny", project / "tiny")
    shutil.copy(sft_folder / "pairs.jsonl", project)
    return "tiny"
