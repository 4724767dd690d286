"""What a metric's name says about it, for when there is no better evidence."""

import functools
import re
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torchmetrics import Metric

Direction = Literal["min", "max"]

_LOWER = {
    *("loss", "error", "err", "nll", "ce", "bce", "xent", "logloss", "kl", "kld", "cost"),
    *("mse", "rmse", "rmsle", "msle", "mae", "mape", "smape", "wmape", "mase", "l1", "l2"),
    *("perplexity", "ppl", "bpc", "bpd", "wer", "cer", "eer", "fid", "lpips", "ece", "brier"),
    *("crps", "fpr", "fnr", "distance", "divergence", "regret", "misclassification"),
}
_HIGHER = {
    *("accuracy", "acc", "f1", "fbeta", "fscore", "auc", "auroc", "aucroc", "auprc", "aupr"),
    *("precision", "recall", "sensitivity", "specificity", "ap", "map", "iou", "miou", "dice"),
    *("jaccard", "r2", "mcc", "kappa", "pearson", "spearman", "corr", "correlation", "bleu"),
    *("rouge", "meteor", "psnr", "ssim", "ndcg", "mrr", "reward", "likelihood", "top1", "top5"),
}
# Each of these words reverses a score's direction, or makes it another quantity.
_TWISTS = {"neg", "negative", "negated", "minus", "inv", "inverse", "inverted", "gap", "drop"}
_TWISTS |= {"diff", "delta", "std", "reduction", "improvement", "gain", "complement"}


def words(name: str) -> list[str]:
    """`val/macroF1_epoch` gives val, macro, f1, epoch; `acc1` gives acc1 and acc."""
    found = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name).lower())
    return found + [word.rstrip("0123456789") for word in found if word[-1].isdigit()]


def direction(name: str) -> Direction | None:
    """Which way is better, if the name leaves no doubt."""
    parts = {*words(name), *words(name.lower())}  # mIoU is one word
    if parts & _TWISTS or re.search(r"(^|[/_ ])(1 ?)?-", name):
        return None
    if parts & {"loss", "error", "err"} or (parts & _LOWER and not parts & _HIGHER):
        return "min"  # a "dice_loss" is a loss
    return "max" if parts & _HIGHER and not parts & _LOWER else None


@functools.cache
def is_counter(name: str) -> bool:
    """Whether it names the step or epoch, which is monitored to keep the latest checkpoints."""
    parts = set(words(name)) - {"train", "trainer", "current", "num", "global"}
    return bool(parts) and parts <= {"step", "steps", "epoch", "iteration", "iter"}


def declared_direction(metric: "Metric") -> Direction | None:
    """The direction that `higher_is_better` declares, unless a subclass has changed `compute`."""
    for kind in type(metric).__mro__:
        if "higher_is_better" in vars(kind):
            break
        if "compute" in vars(kind) and not kind.__module__.startswith("torchmetrics."):
            return None
    if metric.higher_is_better is None:
        return None
    return "max" if metric.higher_is_better else "min"
