"""W&B artifacts that link a run to its split, its starting weights and its look at the test set.

A look is one scoring of the test set by `heldout final`.

These artifacts hold a few fingerprints and no files. Each is named after its fingerprint, so
independent runs with the same split or weights refer to the same artifact. Only
`upload_checkpoint` sends a file.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import wandb

from heldout.config.schema import Recipe
from heldout.runs.store.folder import Run
from heldout.runs.wandb import session


def link(tracker: Any, run: Run, recipe: Recipe, summary: Mapping[str, Any]) -> None:
    """Record a finished run's inputs and outputs in the W&B run `tracker`.

    The inputs are its split and the weights of any run that it started from or refits. The outputs
    are its best weights and, after `final`, its look. Calling this again changes nothing.
    """
    weights = _weights(run)
    tracker.log_artifact(weights)
    if "test" in summary:
        tracker.log_artifact(_look(weights, summary))
    use_split(tracker, summary)
    for role, path in (("init_from", recipe.init_from), ("refit_of", recipe.wandb.refit_of)):
        if path and Run(run.root / path).best.exists():
            _use(tracker, role, _weights(Run(run.root / path)))


def use_split(tracker: Any, summary: Mapping[str, Any]) -> None:
    """Record the split of the run with this summary as an input, if it had validation rows."""
    fingerprint = summary.get("val_fingerprint")
    if fingerprint and summary["val"]:
        _use(tracker, "split", _artifact("split", fingerprint))


def upload_checkpoint(tracker: Any, run: Run) -> None:
    """Upload the run's best checkpoint as a model artifact with the alias `best`."""
    model = wandb.Artifact(f"model-{tracker.id}", "model")
    model.add_file(str(run.best))
    tracker.log_artifact(model, aliases=["best"])


def _use(tracker: Any, role: str, artifact: wandb.Artifact) -> None:
    """Record the artifact as an input. W&B records none offline, so the summary names it too."""
    tracker.summary[f"lineage/{role}"] = artifact.name
    if session.is_online(tracker):
        tracker.use_artifact(artifact)


def _weights(run: Run) -> wandb.Artifact:
    with run.best.open("rb") as file:
        return _artifact("weights", hashlib.file_digest(file, "sha256").hexdigest()[:16])


def _look(weights: wandb.Artifact, summary: Mapping[str, Any]) -> wandb.Artifact:
    """Return the artifact of a look, named after the test set and its number of looks so far."""
    test_set = hashlib.sha256(str(summary.get("test_set")).encode()).hexdigest()[:16]
    look = _artifact("test-look", f"{test_set}-{summary['looks']}")
    look.metadata |= {"weights": weights.metadata["fingerprint"], "look": summary["looks"]}
    return look


def _artifact(kind: str, fingerprint: str) -> wandb.Artifact:
    return wandb.Artifact(f"{kind}-{fingerprint}", kind, metadata={"fingerprint": fingerprint})
