"""Checks that the best weights are the ones kept, and the ones tested."""

from typing import Any

from heldout_callbacks.catalogue import finding
from heldout_callbacks.findings import Finding, Reporter
from heldout_callbacks.observe.lightning_state import logged
from heldout_callbacks.observe.run import Check, Pass, RunView
from heldout_callbacks.observe.tensors import sample_of_weights
from heldout_callbacks.selection.monitors import Monitor, is_selecting, monitors, scores

_DISCREDITING = ("monitor-wrong-direction", "monitor-not-validation", "monitor-not-finite")


class Checkpoints(Check):
    name, covers = "CheckpointCheck", ("best-lost-on-resume", "monitor-stale")

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._saved_bests: dict[str, float] = {}
        self._savers: list[Monitor] = []
        # The last weights, and what to report if they are tested, perhaps by another Trainer.
        self._last: tuple[bytes, Finding] | None = None

    def load(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        self._saved_bests = {
            state["monitor"]: float(state["best_model_score"])
            for state in checkpoint.get("callbacks", {}).values()
            if run.stage == "fit" and state.get("best_model_score") is not None
        }

    def begin_training(self, run: RunView) -> None:
        saved, self._saved_bests = self._saved_bests, {}
        self._savers = [monitor for monitor in monitors(run.trainer) if monitor.job == "keep"]
        self._paths = [saver.owner.best_model_path for saver in self._savers]
        self._validated_at: int | None = None
        self._weights = b""
        for saver in self._savers:
            if saver.key in saved and saver.owner.best_model_score is None:
                message = (
                    f"the checkpoint's best score, {saved[saver.key]:.4g}, was not restored, "
                    "so the next epoch counts as the best however poor it is."
                )
                fix = f"resume with the same dirpath and settings for {saver.who}"
                self.reporter.report(
                    finding("best-lost-on-resume", "warning", saver.key, message, fix)
                )

    def end_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if is_selecting(run.trainer):
            self._validated_at = run.trainer.global_step

    def save(self, run: RunView, checkpoint: dict[str, Any]) -> None:
        trainer = run.trainer
        for index, saver in enumerate(self._savers):
            earlier, self._paths[index] = self._paths[index], saver.owner.best_model_path
            unscored = self._validated_at not in (None, trainer.global_step)
            if earlier != self._paths[index] and unscored and _validation_logs(trainer, saver.key):
                message = (
                    f"{saver.who} kept the weights of step {trainer.global_step} as the best, "
                    f"on the score of step {self._validated_at}."
                )
                fix = (
                    "let it save after validation: drop every_n_train_steps or train_time_interval"
                )
                self.reporter.report(finding("monitor-stale", "warning", saver.key, message, fix))

    def end_pass(self, run: RunView, source: Pass) -> None:
        # Not at the fit's end, by when a callback may have put in better or averaged weights.
        if source.phase == "train" and monitors(run.trainer):
            self._weights = sample_of_weights(run.model)

    def end_training(self, run: RunView) -> None:
        trainer = run.trainer
        values, self._last = scores(trainer), None
        savers, self._savers = self._savers, []
        # Stochastic weight averaging ends on an epoch of its own, at the weights it means to test.
        if any("Averaging" in type(c).__name__ for c in trainer.callbacks):
            return
        stopped = [m for m in monitors(trainer) if getattr(m.owner, "stopped_epoch", 0)]
        judges = [m for m in savers or stopped if m.key in values and _best(m) is not None]
        # The best by a monitor that is itself at fault is nothing to recommend.
        unsound = {f.where for f in self.reporter.findings if f.check in _DISCREDITING}
        judges = [judge for judge in judges if judge.key not in unsound]
        if judges and all(_is_worse(values[judge.key], judge) for judge in judges):
            judge = judges[0]
            message = (
                f"the last weights ({values[judge.key]:.4g}) are being tested, though earlier "
                f"ones were better ({_best(judge):.4g})."
            )
            fix = "EarlyStopping does not restore the best weights: use ValidationEarlyStopping"
            if savers:
                fix = f'pass ckpt_path="best", which is {judge.owner.best_model_path}'
            complaint = finding("last-weights-tested", "warning", judge.key, message, fix)
            self._last = self._weights, complaint

    def begin_evaluation(self, run: RunView, passes: list[Pass]) -> None:
        if self._last and run.stage == "test":
            last, complaint = self._last
            if last and last == sample_of_weights(run.model):
                self.reporter.report(complaint)


def _validation_logs(trainer: Any, key: str) -> bool:
    return {entry.loop for entry in logged(trainer) if key in entry.keys} == {"validation"}


def _best(monitor: Monitor) -> Any:
    return getattr(monitor.owner, "best_model_score" if monitor.job == "keep" else "best_score")


def _is_worse(value: float, monitor: Monitor) -> bool:
    best = float(_best(monitor))
    return value > best if monitor.owner.mode == "min" else value < best
