"""Keep the libraries' chatter off the terminal while a run is at work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from heldout_callbacks import GuardWarning

# A profiler's report was asked for.
LEVELS = {"pytorch": logging.ERROR, "fabric": logging.ERROR, "pytorch.profilers": logging.INFO}


@contextmanager
def no_chatter() -> Iterator[None]:
    loggers = {logging.getLogger(f"lightning.{name}"): level for name, level in LEVELS.items()}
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
