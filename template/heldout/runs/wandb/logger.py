"""The Lightning logger of a run."""

from collections.abc import Mapping

from lightning.pytorch.loggers import WandbLogger

from heldout.runs.wandb import names, session


class RunLogger(WandbLogger):
    """A `WandbLogger` that only warns on errors, and logs a search's trials under `trial/`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with session.harmless():
            super().log_metrics(names.for_job_type(self.experiment.job_type, metrics), step)
