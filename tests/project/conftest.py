import pytest

from tests.project.generating import make_repository


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("source") / "heldout")
