"""Real processes: two under Lightning's launcher, and two torchrun agents on loopback."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import heldout
from heldout.data.batches import Shard, TrainingBatches
from heldout.runs.reloaded import ReloadedRun
from heldout.runs.store.folder import Run
from heldout.runs.train import resume
from tests.runs.own import Clouds
from tests.runs.samples import FLAGS, OWN, assert_same_run, finish, fit, start, write_table
from tests.runs.two_processes import EXACT, free_port, in_two_processes

ROWS = 405
each_strategy = pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_table(rows=ROWS)
        for code, output in in_two_processes("-m", "tests.runs.two_processes"):
            assert code == 0, output
    return folder


@pytest.fixture
def runs(trained, project):
    shutil.copytree(trained, project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("wandb"))


@each_strategy
def test_two_processes_end_at_the_weights_of_one(runs, overlay):
    one, two = fit("one", EXACT), Run.open(f"{overlay}-exact")
    assert (one.summary["rows"]["train"], one.summary["rows"]["val"]) == (283, 61)
    assert_same_run(two, one, tolerance=1e-9)
    assert two.summary["decay_groups"] == one.summary["decay_groups"]
    assert {each["severity"] for each in two.summary["findings"]} == {"note"}
    assert two.summary["findings"] == one.summary["findings"]
    assert two.history[-1]["penalty"] == pytest.approx(one.history[-1]["penalty"])


@each_strategy
def test_the_scores_are_those_of_the_checkpoint_in_one_process(runs, overlay):
    run = Run.open(f"{overlay}-unbroken")
    for split in ("train", "val"):
        assert ReloadedRun(run).results(split).scores == pytest.approx(run.summary[split], abs=1e-6)
    assert heldout.final(run).summary["looks"] == 1


@each_strategy
def test_ones_own_module_counts_each_row_once(runs, overlay):
    run, data = Run.open(f"{overlay}-own"), Clouds()
    torch.manual_seed(0)
    data.setup("fit")
    points = torch.stack([row["point"] for row in data.val])
    error = heldout.load(run).error({"point": points}).item()
    assert run.summary["val"]["loss"] == pytest.approx(error, abs=1e-6)
    assert run.summary["train"]
    assert [found["check"] for found in run.summary["findings"]] == ["still-improving"]


@each_strategy
@pytest.mark.parametrize(("stopped", "unbroken"), [("end", "unbroken"), ("own-middle", "own")])
def test_two_processes_resume_bit_for_bit(runs, overlay, stopped, unbroken):
    assert_same_run(Run.open(f"{overlay}-{stopped}"), Run.open(f"{overlay}-{unbroken}"))


@each_strategy
def test_one_process_resumes_what_two_began(runs, overlay):
    run = resume(f"{overlay}-left", {"trainer.devices": 1}, quiet=True)
    assert_same_run(run, Run.open(f"{overlay}-exact"), tolerance=1e-9)


def planted(**arguments):
    return f"--trainer.callbacks+={ {'class_path': f'{OWN}.At', 'init_args': arguments} }"


def test_a_signal_to_one_rank_saves_and_ends_both():
    write_table()
    flag = planted(step=12, send="SIGUSR1", rank=1)
    ranks = in_two_processes("-m", "heldout", "train", "table", "ddp", *FLAGS, flag)
    output = "".join(printed for _, printed in ranks)
    assert [code for code, _ in ranks] == [128 + signal.SIGUSR1] * 2, output
    assert "rehearsing on 2 CPU processes" in output
    assert output.count("heldout resume") == 1
    (folder,) = Path("runs").iterdir()
    assert torch.load(folder / "last.ckpt", weights_only=True)["global_step"] in range(12, 19)


def test_an_exception_on_one_rank_ends_the_job_with_its_message():
    write_table()
    words = ["train", "table", "fsdp", *FLAGS, planted(step=12, rank=1), "--out=run"]
    code, output = finish(start("-m", "heldout", *words))
    assert code != 0
    assert "planted on one rank" in output
    assert output.count("Traceback") == 1


def test_two_torchrun_agents_make_one_run():
    write_table(rows=ROWS)
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--start-method=fork"]
    Path("command.py").write_text("from heldout.cli import main\nmain()")
    words = ["--run-path", "command.py", "train", "table", "multinode", *FLAGS]
    words += [f"--{key}={value}" for key, value in EXACT.items()]
    agents = [start(*launch, f"--node-rank={node}", *words) for node in (0, 1)]
    for code, output in [finish(agent) for agent in agents]:
        assert code == 0, output
    (folder,) = Path("runs").iterdir()
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1
    assert_same_run(Run(folder), fit("one", EXACT), tolerance=1e-9)


class Identity:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def take(self, positions):
        return positions.double()


@given(rows=st.integers(2, 60), size=st.integers(2, 20), world=st.integers(1, 7))
def test_weighted_shares_average_to_the_whole_batch(rows, size, world):
    def batches(**place):
        return TrainingBatches(Identity(rows), torch.arange(rows), size, rows, seed=0, **place)

    ranks = [batches(rank=rank, world=world) for rank in range(world)]
    whole = [x for x, _ in batches()]
    assert sorted(torch.cat(whole).tolist()) == list(range(rows))
    for index, shares in enumerate(zip(*ranks, strict=True)):
        means = [x.mean() * rank.weight(index) for rank, (x, _) in zip(ranks, shares, strict=True)]
        assert sum(means) / world == pytest.approx(whole[index].mean())
        assert min(len(x) for x, _ in shares) >= 2


@given(rows=st.integers(1, 30), world=st.integers(1, 7))
def test_shards_interleave_to_each_row_once(rows, world):
    shards = [Shard(torch.arange(rows), rank, world).positions() for rank in range(world)]
    assert torch.stack(shards, 1).flatten()[:rows].tolist() == list(range(rows))
