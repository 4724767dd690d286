"""Many runs in one pair of processes, since starting a process costs more than a run here."""

from contextlib import suppress

from heldout.runs.fit import processes
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume
from tests.runs.own import At
from tests.runs.samples import OWN, fit, fit_own

# Of 283 training rows, each batch has an odd number, and the last has 3: too few to share.
EXACT = {"trainer.precision": "64-true", "model.dropout": 0.0, "optimizer.l2": 0.01}
EXACT |= {"data.batch_size": 35, "optimizer.l1": 0.001, "trainer.gradient_clip_val": 0.5}
NORMED = {"model": f"{OWN}.Normed"}


def main():
    processes.POLL_SECONDS = 0  # stop at the very step
    for overlay in ("ddp", "fsdp"):
        fit(f"{overlay}-exact", EXACT, [overlay])
        fit(f"{overlay}-unbroken", NORMED, [overlay])
        fit_own(f"{overlay}-own", {}, [overlay])
        for name, keys, step in (("middle", NORMED, 12), ("end", NORMED, 18), ("left", EXACT, 4)):
            with suppress(Interrupted):
                fit(f"{overlay}-{name}", keys, [overlay], callbacks=[At(step, "SIGTERM", rank=1)])
            if name != "left":
                resume(f"{overlay}-{name}", quiet=True)


if __name__ == "__main__":
    main()
