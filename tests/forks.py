"""Python processes that start at once: forks of a server that has the libraries loaded.

A new interpreter spends about eight seconds on imports, which is more than most tests take.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types
from contextlib import suppress
from pathlib import Path

LIBRARIES = (
    "lightning",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "pandas",
    "pyarrow.parquet",
    "sklearn.datasets",
    "sklearn.ensemble",
    "sklearn.linear_model",
    "jsonargparse",
    "optuna",
    "wandb",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


class Forked:
    """The part of `subprocess.Popen` that the tests use. Both outputs go to one pipe."""

    def __init__(self, words, environment):
        self.args, self.returncode = words, None
        self._output, output = os.pipe()
        self._news, news = os.pipe()
        job = {"words": words, "environment": environment, "folder": str(Path.cwd())}
        socket.send_fds(_server(), [json.dumps(job).encode()], [output, news])
        os.close(output)
        os.close(news)
        self.pid = self._read_number()

    def poll(self):
        if self.returncode is None and select.select([self._news], [], [], 0)[0]:
            self.returncode = self._read_number()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout):
        deadline, chunks = time.monotonic() + timeout, []
        while not chunks or chunks[-1]:
            if not select.select([self._output], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise subprocess.TimeoutExpired(self.args, timeout, b"".join(chunks))
            chunks.append(os.read(self._output, 2**16))
        if self.returncode is None:
            self.returncode = self._read_number()
        os.close(self._output)
        os.close(self._news)
        return b"".join(chunks).decode(errors="replace"), None

    def _read_number(self):
        return int.from_bytes(os.read(self._news, 4), signed=True)


@functools.cache
def _server():
    """It ends when this process does, as its socket then closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, cwd="/", **quiet)
    theirs.close()
    return ours


def _temporary_folders():
    """wandb makes some as it is imported, and removes them at exit. So each job makes its own."""
    folders = [each for each in gc.get_objects() if type(each) is tempfile.TemporaryDirectory]
    for folder in folders:
        folder.cleanup()
    return folders


def _serve(connection):
    """Returns a job, in the process that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, pipes, *_ = socket.recv_fds(connection, 2**17, 2)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            break
        for pipe in pipes:
            os.close(pipe)

    # This process stays, as only a parent can learn the job's exit code.
    connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, news = pipes
    child = os.fork()
    if child == 0:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.close(news)
        return json.loads(message)
    os.close(output)
    with suppress(BrokenPipeError):
        os.write(news, child.to_bytes(4, signed=True))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(news, code.to_bytes(4, signed=True))
    os._exit(0)


def _run(words, environment, folder):
    """Do as `python [-P] (-m MODULE | -c CODE | SCRIPT) ARGUMENTS...` would."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    if words[0] == "-P":
        words = words[1:]
    else:
        sys.path.insert(
            0, folder if words[0] in ("-m", "-c") else str(Path(words[0]).resolve().parent)
        )

    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.modules["__main__"] = types.ModuleType("__main__")
        exec(words[1], vars(sys.modules["__main__"]))
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    runpy.run_path(Path(__file__).with_name("shortcuts.py"))["take"]()
    folders = _temporary_folders()
    gc.freeze()
    gc.enable()
    job = _serve(socket.socket(fileno=int(sys.argv[1])))
    for folder in folders:
        folder.__init__()
    _run(**job)
