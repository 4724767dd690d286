"""The Lightning logger of a run."""

from collections.abc import Mapping

from lightning.pytorch.loggers import WandbLogger

from heldout.runs.wandb import names, session


class RunLogger(WandbLogger):
    """A `WandbLogger` that cannot fail the run, and gives a trial's scores names of their own."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with session.harmless():
            super().log_metrics(names.for_job_type(self.experiment.job_type, metrics), step)
