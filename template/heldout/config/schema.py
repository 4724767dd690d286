"""The keys of a recipe and their defaults. Read before torch is imported."""

from dataclasses import dataclass, field
from typing import Any, Literal

from heldout.config.data import DataSettings
from heldout.errors import UserError

CLASSES = ("model", "module", "datamodule")


@dataclass
class OptimizerSettings:
    name: Literal["adamw", "muon", "sgd"] = "adamw"  # muon: for convolutions, with AdamW elsewhere
    lr: float = 3e-3
    lr_scale: float = 1.0  # multiplies the rates of any module's optimizers, your own too
    momentum: float = 0.9  # AdamW's first beta
    weight_decay: float = 0.01  # decoupled: each step multiplies w by 1 - lr * weight_decay
    l2: float = 0.0  # the objective gains l2 * w² / 2
    l1: float = 0.0  # the objective gains l1 * |w|
    exempt: list[str] = field(default_factory=list)  # besides gains, biases and embeddings
    warmup: float = 0.05  # a share of all steps
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        for key in ("lr", "lr_scale", "weight_decay", "l2", "l1"):
            if not (value := getattr(self, key)) >= 0:
                raise UserError(f"optimizer.{key} is {value}. Give 0 or more.")
        for key in ("momentum", "warmup", "label_smoothing"):
            if not 0 <= (value := getattr(self, key)) < 1:
                raise UserError(f"optimizer.{key} is {value}. Give a share, from 0 to below 1.")


@dataclass
class StoppingSettings:
    monitor: str | None = None  # chooses best.ckpt: a logged key, "metric", or else the val loss
    patience: int | None = 10  # validations without a new best; null never stops
    min_delta: float = 0.0
    mode: Literal["min", "max"] | None = None  # taken from the metric unless given


@dataclass
class WandbSettings:
    project: str | None = None  # else WANDB_PROJECT, else the name of the project's folder
    entity: str | None = None
    group: str | None = None  # else the recipe's name
    job_type: str = "train"
    name: str | None = None  # else the name of the run folder
    tags: list[str] = field(default_factory=list)


@dataclass
class ClusterSettings:
    """Where `study`, `tune` and `diagnose` train their runs."""

    executor: Literal["pool", "slurm", "submitit-local"] = "pool"  # pool: this machine
    jobs: int = 4  # at once; each takes run after run
    partition: str | None = None
    gpus: int = 0  # for each job, as are the next three
    cpus: int = 1
    memory_gb: int | None = None
    minutes: int = 60
    options: dict[str, Any] = field(default_factory=dict)  # more for sbatch, as in {account: lab}


@dataclass
class Recipe:
    name: str = "run"
    seed: int = 0
    allow: list[str] = field(default_factory=list)
    init_from: str | None = None
    # Of a binary task: a probability, f1, accuracy, balanced_accuracy, precision=P or recall=R.
    threshold: float | str = "auto"  # f1 if a class is rare, else 0.5
    compile: bool | str = False  # true, or a mode of torch.compile
    data: DataSettings = field(default_factory=DataSettings)
    # These three are {"class_path": ..., "init_args": {...}}.
    model: dict[str, Any] | None = None
    module: dict[str, Any] | None = None
    datamodule: dict[str, Any] | None = None
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    stopping: StoppingSettings = field(default_factory=StoppingSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    trainer: dict[str, Any] = field(default_factory=dict)
    search: list[str] = field(default_factory=list)  # for `tune`: KEY=A,B or KEY=log:LOW:HIGH
    cluster: ClusterSettings = field(default_factory=ClusterSettings)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UserError(f"seed is {self.seed}. Give a whole number from 0 to {2**32 - 1}.")
