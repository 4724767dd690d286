"""Waits that no test can observe, taken out of the tests' own processes and their forks."""

import functools
import os


def take():
    from lightning.fabric.utilities import registry

    os.fsync = lambda descriptor: None  # it guards against a power cut, and not against a kill
    # Each new Trainer reads the metadata of every installed package.
    registry.entry_points = functools.cache(registry.entry_points)
