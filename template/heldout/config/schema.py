"""The keys of a recipe and their defaults. Read before torch is imported.

The comment above each key is its entry in docs/reference/keys.md.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from heldout.config.data import DataSettings
from heldout.errors import UserError

CLASSES = ("model", "module", "datamodule")
SEEDS = 2**32  # NumPy's global generator takes no larger one


@dataclass
class OptimizerSettings:
    """How `heldout.Module` learns. A LightningModule of your own takes only `lr_scale`."""

    # `muon` acts on convolutions, with AdamW for all other parameters.
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    # The peak learning rate.
    lr: float = 3e-3
    # Multiplies the learning rates of any module's optimizers, your own too.
    lr_scale: float = 1.0
    # The momentum. For AdamW it is the first beta.
    momentum: float = 0.9
    # Decoupled decay: each step multiplies a weight by 1 − lr × weight_decay.
    weight_decay: float = 0.01
    # Adds l2 × w² / 2 to the objective, after any gradient clipping.
    l2: float = 0.0
    # Adds l1 × |w| to the objective, as a proximal step that can leave a weight at exactly 0.
    l1: float = 0.0
    # Patterns of more parameters to exempt from `weight_decay`, `l2` and `l1`, besides biases,
    # gains and embeddings. A pattern that matches nothing is an error.
    exempt: list[str] = field(default_factory=list)
    # The share of all steps over which the learning rate rises.
    warmup: float = 0.05
    # How the learning rate then falls. It ends at the last planned step.
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    # Label smoothing, in training only.
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        for key in ("lr", "lr_scale", "weight_decay", "l2", "l1"):
            value = getattr(self, key)
            if not value >= 0:  # which refuses NaN too
                raise UserError(f"optimizer.{key} is {value}. Give 0 or more.")
        for key in ("momentum", "warmup", "label_smoothing"):
            value = getattr(self, key)
            if not 0 <= value < 1:
                raise UserError(f"optimizer.{key} is {value}. Give a share, from 0 to below 1.")


@dataclass
class StoppingSettings:
    """How the best weights are chosen, and when training stops. Only validation scores count."""

    # The score that chooses best.ckpt: a key that validation logs, or `metric` for the task's main
    # score. Unless given, it is the validation loss.
    monitor: str | None = None
    # The number of validations without a new best before the run stops. `null` never stops.
    patience: int | None = 10
    # The least change that counts as a new best.
    min_delta: float = 0.0
    # Whether lower or higher is better. Unless given, it is taken from the metric.
    mode: Literal["min", "max"] | None = None


@dataclass
class WandbSettings:
    """Where a run is logged in Weights & Biases."""

    # Unless given, it is WANDB_PROJECT, or else the name of the project's folder.
    project: str | None = None
    # The user or team. Unless given, it is the default of your login.
    entity: str | None = None
    # Unless given, it is the recipe's name.
    group: str | None = None
    # The kind of run, by which W&B can group and filter.
    job_type: str = "train"
    # Unless given, it is the name of the run folder.
    name: str | None = None
    # The run's tags.
    tags: list[str] = field(default_factory=list)
    # Upload best.ckpt as an artifact. It holds the fitted preprocessing, such as category names.
    checkpoint: bool = False
    # Show the names of the classes in the confusion matrix. Otherwise they are numbered.
    class_names: bool = False
    # The run that this one refits, to which W&B then links it. `heldout refit` sets this.
    refit_of: str | None = None


@dataclass
class ClusterSettings:
    """Where `study`, `tune` and `diagnose` train their runs."""

    # `pool` trains on this machine. `submitit-local` rehearses SLURM's jobs here.
    executor: Literal["pool", "slurm", "submitit-local"] = "pool"
    # The number of jobs that run at once.
    jobs: int = 4
    # The most runs that one job trains. Unless given, the runs are shared out evenly among `jobs`.
    runs_per_job: int | None = None
    # SLURM's partition.
    partition: str | None = None
    # The GPUs of each job.
    gpus: int = 0
    # The CPUs of each job.
    cpus: int = 1
    # The memory of each job, in gigabytes.
    memory_gb: int | None = None
    # The time limit of each job.
    minutes: int = 60
    # More options for sbatch, as in `{account: lab}`.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Recipe:
    """The keys that belong to no group."""

    # The name of the run folder and of the W&B group. Unless given, it is that of the recipes.
    name: str = "run"
    # Seeds the initial weights, the order of batches, dropout and augmentation, never the split.
    seed: int = 0
    # Waived checks, each as `check`, or as `check:place` for one place, such as a column.
    allow: list[str] = field(default_factory=list)
    # A run whose best weights and preprocessing to start from. It is refused if that run, or one
    # before it, trained on rows or groups that this one holds out.
    init_from: str | None = None
    # The probability above which a binary model says yes, or an aim by which it is chosen on
    # validation rows: f1, accuracy, balanced_accuracy, precision=0.9 or recall=0.9. `auto` aims at
    # the mean F1 of both classes, with more weight on the rarer.
    threshold: float | str = "auto"
    # True, or a mode of torch.compile. `reduce-overhead` uses CUDA graphs.
    compile: bool | str = False
    # How many training rows are scored at each validation, for the `train` score and its `gap` to
    # validation. 0 turns those off. Unless given, it is up to 4,096, and for a validation_step of
    # your own, half as many as validation has.
    matched_rows: int | None = None
    data: DataSettings = field(default_factory=DataSettings)
    # The network's class. Its arguments are keys, as in `--model.width=64`.
    model: dict[str, Any] | None = None
    # A LightningModule of your own. Its arguments are keys, as in `--module.lr=0.01`.
    module: dict[str, Any] | None = None
    # A LightningDataModule of your own, in place of `data.source`.
    datamodule: dict[str, Any] | None = None
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    stopping: StoppingSettings = field(default_factory=StoppingSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    # Any argument of Lightning's Trainer, as in `--trainer.max_epochs=5`.
    trainer: dict[str, Any] = field(default_factory=dict)
    # The space that `tune` searches: each as KEY=A,B or KEY=LOW:HIGH or KEY=log:LOW:HIGH.
    search: list[str] = field(default_factory=list)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)

    def __post_init__(self) -> None:
        self.flags: frozenset[str] = frozenset()  # the keys that `recipe.load` was given as flags
        if not 0 <= self.seed < SEEDS:
            raise UserError(f"seed is {self.seed}. Give a whole number from 0 to {SEEDS - 1}.")
        if self.matched_rows is not None and self.matched_rows < 0:
            raise UserError(f"matched_rows is {self.matched_rows}. Give 0 or more.")
