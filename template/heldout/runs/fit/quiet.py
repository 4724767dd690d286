"""Keep the libraries' chatter off the terminal while a run is at work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from heldout_callbacks import GuardWarning

# Of Lightning's two packages, the one imported last gets the messages of both.
LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
PROFILERS = "lightning.pytorch.profilers"  # not silenced: the user has asked for their report


@contextmanager
def no_chatter() -> Iterator[None]:
    loggers = {logging.getLogger(name): logging.ERROR for name in LOGGERS}
    loggers[logging.getLogger(PROFILERS)] = logging.INFO
    # Setting a level visits every logger there is, so a nested call leaves them alone.
    before = {logger: logger.level for logger, level in loggers.items() if logger.level != level}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.|torch\.distributed\.")
        warnings.simplefilter("ignore", GuardWarning)  # the summary lists them
        for logger in before:
            logger.setLevel(loggers[logger])
        try:
            yield
        finally:
            for logger, level in before.items():
                logger.setLevel(level)
