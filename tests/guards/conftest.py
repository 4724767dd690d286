import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The guards search the heap for a plain loop's model, and pass over what is frozen."""
    gc.collect()
    gc.freeze()
