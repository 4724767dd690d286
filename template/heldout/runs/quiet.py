"""Keep the libraries' chatter off the terminal while a run is at work."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from heldout_callbacks import GuardWarning


@contextmanager
def no_chatter() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.|torch\.distributed\.")
        warnings.simplefilter("ignore", GuardWarning)  # the summary lists them
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
