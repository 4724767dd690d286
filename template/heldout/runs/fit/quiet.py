"""Keep the libraries' chatter off the terminal while a run is at work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from heldout_callbacks import GuardWarning

# Of Lightning's two packages, the one imported last gets the messages of both.
LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
PROFILERS = "lightning.pytorch.profilers"  # whose report was asked for


@contextmanager
def no_chatter() -> Iterator[None]:
    loggers = {logging.getLogger(name): logging.ERROR for name in LOGGERS}
    loggers[logging.getLogger(PROFILERS)] = logging.INFO
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.|torch\.distributed\.")
        warnings.simplefilter("ignore", GuardWarning)  # the summary lists them
        for logger, level in loggers.items():
            logger.setLevel(level)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
