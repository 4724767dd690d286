"""Settings of the garbage collector and of malloc that make a command faster."""

import atexit
import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

_owns_process = False


def own_process() -> None:
    """Apply the settings that affect the whole process. Only the command line calls this."""
    global _owns_process
    _owns_process = True
    atexit.register(gc.freeze)  # skips the last collection, as the system frees it all anyway
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each step's activations back to the kernel, and the next faults them in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would scan torch's objects many times as they load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _owns_process:
            gc.freeze()  # modules stay for good, so no later collection need scan them
        if was_enabled:
            gc.enable()
