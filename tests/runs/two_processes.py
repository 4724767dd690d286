"""Many runs in one pair of processes, since starting a process costs more than a run here."""

import socket
from contextlib import suppress

from heldout.runs.fit import processes
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume
from tests.runs.own import At
from tests.runs.samples import OWN, finish, fit, fit_own, start

# Of 283 training rows, each batch has an odd number, and the last has 3: too few to share.
EXACT = {"trainer.precision": "64-true", "model.dropout": 0.0, "optimizer.l2": 0.01}
EXACT |= {"data.batch_size": 35, "optimizer.l1": 0.001, "trainer.gradient_clip_val": 0.5}
NORMED = {"model": f"{OWN}.Normed"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def in_two_processes(*words, **environment):
    """Each rank's exit code and output. Lightning's own launcher would start the second cold."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"}
    ranks = [start(*words, LOCAL_RANK=rank, **place, **environment) for rank in "01"]
    try:
        return [finish(rank, 900) for rank in ranks]
    finally:
        ranks[1].kill()


def main():
    processes.POLL_SECONDS = 0  # stop at the very step
    for overlay in ("ddp", "fsdp"):
        fit(f"{overlay}-exact", EXACT, [overlay])
        fit(f"{overlay}-unbroken", NORMED, [overlay])
        fit_own(f"{overlay}-own", {}, [overlay])
        for name, train, keys, step in (
            ("end", fit, NORMED, 18),
            ("own-middle", fit_own, {}, 7),
            ("left", fit, EXACT, 4),
        ):
            with suppress(Interrupted):
                train(f"{overlay}-{name}", keys, [overlay], callbacks=[At(step, "SIGTERM", rank=1)])
            if name != "left":
                resume(f"{overlay}-{name}", quiet=True)


if __name__ == "__main__":
    main()
