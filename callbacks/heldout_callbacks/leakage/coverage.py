"""Whether an evaluation loader scores each of its rows exactly once."""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils import data

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding
from heldout_callbacks.observe.loaders import samplers_of
from heldout_callbacks.observe.samplers import dataset_size


def miscounts(loader: Any, where: str, drops_padding: bool) -> Iterator[Finding]:
    """Warn of each way in which a loader leaves rows out of a score, or counts them twice.

    `drops_padding` says that the module ignores the rows that a DistributedSampler repeats.
    """

    def warning(check: str, message: str, fix: str) -> Finding:
        return finding(check, "warning", where, message, fix)

    if dataset_size(loader) is None:
        return
    for sampler in samplers_of(loader):
        if isinstance(sampler, data.BatchSampler):
            size = len(sampler.sampler) if isinstance(sampler.sampler, Sized) else 0
            lost = size % sampler.batch_size
            if sampler.drop_last and lost:
                message = f"drop_last=True leaves {lost} of {size} rows out of the score."
                yield warning("rows-dropped", message, "set drop_last=False for evaluation")
        elif isinstance(sampler, data.DistributedSampler):
            size = len(sampler.dataset)  # type: ignore[arg-type]
            extra = len(sampler) * sampler.num_replicas - size if sampler.total_size != size else 0
            if extra < 0 and sampler.drop_last:
                message = f"the sampler leaves {-extra} of {size} rows out of the score."
                yield warning("rows-dropped", message, "set drop_last=False for evaluation")
            elif extra > 0 and not drops_padding and _pads(sampler):
                message = (
                    f"{size} rows do not divide among {sampler.num_replicas} processes, so the "
                    f"sampler repeats {extra}, and the score depends on the number of devices."
                )
                fix = (
                    "evaluate on one device, or skip a rank's k-th row where k * world_size + "
                    "rank >= len(dataset) and set drops_padding = True on the module"
                )
                yield warning("padded-evaluation", message, fix)
        elif getattr(sampler, "replacement", False) is True:
            message = "rows are drawn with replacement: some count twice and others not at all."
            yield warning("rows-counted-twice", message, "keep that sampler for training")
        elif isinstance(sampler, data.RandomSampler) and len(sampler) < len(sampler.data_source):
            message = f"each pass scores another {len(sampler)} of {len(sampler.data_source)} rows."
            yield warning("rows-dropped", message, "evaluate on a fixed Subset")


def shortfall(loader: Any, rows: int, batch: int, where: str) -> Iterator[Finding]:
    """Warn if a pass of `rows` missed less than one batch. A larger gap may be a chosen subset."""
    if getattr(loader, "batch_sampler", None) is None or loader.batch_size not in (None, batch):
        return
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
    if 0 < size - rows < batch < size:
        message = f"only {rows} of {size} rows were scored."
        yield finding("rows-dropped", "warning", where, message, "keep the last batch")


def _pads(sampler: data.DistributedSampler) -> bool:
    """Whether it repeats rows as torch's does, which a subclass with its own order may not."""
    kind = type(sampler)
    return kind.__iter__ is data.DistributedSampler.__iter__ or "lightning" in kind.__module__
