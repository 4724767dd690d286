"""Time `heldout study` and `heldout tune` beside the usual Lightning programs: `make bench`.

Both sides get the same features, network, epochs and search space. The usual side keeps torch's
own dropout, and searches with Optuna's defaults. Fresh rows are the test split, which neither side
has seen. CPU seconds are those of all a side's processes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.made_up import write_table

DROPOUTS, SEEDS, TRIALS = (0.0, 0.3, 0.5), 5, 40


def usual(work, source, target):
    import optuna
    import torch
    from lightning.pytorch.callbacks import EarlyStopping
    from sklearn.metrics import roc_auc_score
    from torch.utils.data import TensorDataset

    from benchmarks.speed_usual import Usual, fit
    from heldout import recipe
    from heldout.analysis.tune import space
    from heldout.data.prepare import prepare
    from heldout.runs import parts

    base = recipe.load(["table"], {"data.source": source, "data.target": target})
    prepared = prepare(base.data, Path.cwd())
    encoded = (prepared.tensors(split) for split in ("train", "val", "test"))
    sets = [TensorDataset(x.take(torch.arange(len(y))), y) for x, y in encoded]
    shape = {"task": vars(prepared.task), "arguments": {**prepared.encoder.arguments, "outputs": 2}}

    class Decayed(Usual):
        def configure_optimizers(self):
            optimizers, schedulers = super().configure_optimizers()
            optimizers[0].param_groups[0]["weight_decay"] = self.decay
            return optimizers, schedulers

    def trained(change):
        """The validation and the fresh-row AUROC of the best checkpoint."""
        arm = recipe.changed(base, change)
        module = Decayed(parts.new_module(arm, shape).net, 2, arm.optimizer.lr)
        module.decay = arm.optimizer.weight_decay
        for place, layer in enumerate(layers := module.net.layers):
            if isinstance(layer, torch.nn.Dropout):
                layers[place] = torch.nn.Dropout(layer.p)
        stop = EarlyStopping("val/loss", patience=arm.stopping.patience)
        fit(module, sets, arm.trainer["max_epochs"], [stop], prepared.settings.batch_size)
        best = torch.load(module.trainer.checkpoint_callback.best_model_path)
        module.load_state_dict(best["state_dict"])
        with torch.no_grad():
            scored = ((module.eval().net(x), y) for x, y in (rows.tensors for rows in sets[1:]))
            return [roc_auc_score(y, logits[:, 1] - logits[:, 0]) for logits, y in scored]

    if work == "study":
        for change in [{}, *({"model.dropout": p} for p in DROPOUTS)]:
            for seed in range(SEEDS):
                trained(change | {"seed": seed})
        return
    keys = {k: space.distribution(k, text, None) for k, text in space.as_texts(base.search).items()}
    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    scores = []
    for _ in range(TRIALS):
        trial = search.ask(keys)
        scores.append(trained(trial.params))
        search.tell(trial, scores[-1][0])
    print(json.dumps(dict(zip(("reported", "fresh"), max(scores), strict=True))))


def timed(name, *words):
    """Prints the times, and returns the JSON that the command printed last."""
    wall, cpu = time.time(), sum(os.times()[2:4])
    done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    if name:
        wall, cpu = time.time() - wall, sum(os.times()[2:4]) - cpu
        print(f"  {name:28}{wall:8.1f} s{cpu:8.1f} CPU s", flush=True)
    last = done.stdout.strip().rpartition("\n")[2]
    return json.loads(last) if last.startswith("{") else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help="study, search or both (the default)")
    parser.add_argument("--table", type=os.path.abspath, help="a CSV file; else a made-up table")
    parser.add_argument("--target", default="y", help="its column of two classes")
    parser.add_argument("--trials", type=int, nargs="+", default=[8, TRIALS], help="heldout's")
    parser.add_argument("--usual", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.usual:
        return usual(options.work[0], options.table, options.target)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), WANDB_MODE="offline")
        os.environ.update(HELDOUT_LEDGER=f"{folder}/ledger.jsonl", XDG_CACHE_HOME=folder)
        os.chdir(folder)
        Path("pyproject.toml").touch()
        table = options.table or write_table("table.csv", 32_561)
        ours = ["table", f"--data.source={table}", f"--data.target={options.target}", "--json"]
        ours += ["--trainer.accelerator=cpu"]
        theirs = ["--usual", "--table", table, "--target", options.target]
        if "study" in (work := options.work or ["study", "search"]):
            print(f"A study of {len(DROPOUTS) + 1} arms and {SEEDS} seeds")
            vary = f"--vary=model.dropout={','.join(map(str, DROPOUTS))}"
            timed("heldout", "heldout", "study", *ours, vary)
            timed("usual Lightning", "benchmarks.search", "study", *theirs)
        if "search" in work:
            print("A search, and its AUROC")
            for trials in options.trials:
                name = f"heldout, {trials} trials"
                result = timed(name, "heldout", "tune", *ours, f"--trials={trials}")
                timed("", "heldout", "final", result["final"], "--reason=a benchmark")
                fresh = json.loads(Path(result["final"], "summary.json").read_text())["test"]
                reported, verdict = (result["arms"][result["winner"]]["mean"], result["arms"][1])
                print(
                    f"    reported {reported:.4f}, fresh {fresh['auroc']:.4f}", verdict["verdict"]
                )
            scores = timed(f"Optuna, {TRIALS} trials", "benchmarks.search", "search", *theirs)
            print("    reported {reported:.4f}, fresh {fresh:.4f}".format(**scores))
    return None


if __name__ == "__main__":
    main()
