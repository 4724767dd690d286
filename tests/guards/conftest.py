import functools
import gc

import pytest
from lightning.pytorch.trainer.connectors import callback_connector


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The guards search the heap for a plain loop's model, and pass over what is frozen."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def entry_points_read_once():
    """Each new Trainer would read the metadata of every installed package."""
    with pytest.MonkeyPatch.context() as patch:
        load = functools.cache(callback_connector._load_external_callbacks)
        patch.setattr(callback_connector, "_load_external_callbacks", load)
        yield
