"""Waits that no test can observe, taken out of the tests' own processes and their forks."""

import functools
import os


def take():
    from lightning.pytorch.trainer.connectors import callback_connector as connector

    os.fsync = lambda descriptor: None  # it guards against a power cut, and not against a kill
    # Each new Trainer reads the metadata of every installed package.
    connector._load_external_callbacks = functools.cache(connector._load_external_callbacks)
