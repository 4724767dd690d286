"""The runs of two processes that the tests compare, made in one pair of them."""

from contextlib import suppress

from heldout.runs.fit import processes
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume
from tests.runs.own import At
from tests.sft.samples import EXACT, fit

ACCUMULATED = {"data.batch_size": 5, "trainer.accumulate_grad_batches": 3}
# Saved in bfloat16, as most models are, and so widened only once it is sharded.
ADAPTED = {"data.pretrained": "half", "model.lora": 2, "model.activation_checkpointing": True}
ADAPTED |= {"trainer.max_epochs": 1, "data.batch_size": 16, "optimizer.lr": 0.001}


def main():
    processes.POLL_SECONDS = 0  # stop at the very step
    fit("ddp", EXACT | ACCUMULATED, ["ddp"])
    for name, keys in (("fsdp", EXACT | ACCUMULATED), ("adapted", ADAPTED)):
        with suppress(Interrupted):
            fit(name, keys, ["fsdp"], callbacks=[At(2, "SIGTERM", rank=1)])
        resume(name, quiet=True)


if __name__ == "__main__":
    main()
