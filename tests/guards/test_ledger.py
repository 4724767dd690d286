import json
import multiprocessing
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from heldout_callbacks import ledger
from heldout_callbacks.fingerprints import KEPT, Sketch
from heldout_callbacks.hashing import hash_fields, mix
from heldout_callbacks.lockout import weights_fingerprint
from heldout_callbacks.observe.batches import fields_of

fork = multiprocessing.get_context("fork")


def sketch(numbers):
    return Sketch().add(mix(np.asarray(numbers, dtype=np.uint64) + np.uint64(1)))


ROWS = sketch(range(500)).fingerprint()


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=60), st.integers(1, 9))
def test_a_fingerprint_ignores_order_and_batching(numbers, parts):
    numbers = np.concatenate([numbers, np.arange(2000)])
    pieces = Sketch()
    for piece in np.array_split(numbers[::-1], parts):
        pieces.merge(sketch(piece))
    whole = sketch(numbers).fingerprint()
    assert pieces.fingerprint() == whole
    assert Sketch.from_fingerprint(json.loads(json.dumps(whole))).fingerprint() == whole


@pytest.mark.parametrize("rows", [100, 100_000])
@pytest.mark.parametrize(
    ("start", "size", "same"),
    [(0, 1, True), (0.4, 1, True), (0.6, 1, False), (1, 1, False), (0.5, 0.1, True), (0, 9, True)],
)
def test_sets_are_the_same_when_over_half_of_the_smaller_is_shared(rows, start, size, same):
    first, second = sketch(range(rows)), sketch(np.arange(size * rows) + start * rows)
    assert first.is_same_set(second) == second.is_same_set(first) == same
    assert len(second.hashes) <= KEPT


@pytest.mark.parametrize(("values", "rows"), [(16, 64), (64, 64), (256, 1000), (5000, 20_000)])
def test_rows_that_repeat_naturally_do_not_make_two_sets_one(values, rows):
    first, second = np.random.default_rng(0).integers(values, size=(2, rows))
    assert not sketch(first).is_same_set(sketch(second))
    assert sketch(first).is_same_set(sketch(first[::-1]))


def test_row_hashes_never_change():
    """Every ledger ever written depends on these."""
    batch = {"x": torch.tensor([[0.5, -1.0]]), "y": torch.tensor([3]), "name": ["é"]}
    assert hash_fields(fields_of(batch)).tolist() == [8677679438399384301]


def test_row_hashes_ignore_the_length_of_padding_but_not_the_content():
    def hashed(*row):
        return hash_fields(fields_of(torch.tensor([row]))).item()

    assert hashed(5, 7, 1) == hashed(5, 7, 1, 1, 1)
    grid = torch.cartesian_prod(*[torch.arange(-1, 3)] * 6)
    for rows in (grid, grid.float()):
        assert len(set(hash_fields(fields_of(rows)))) == len(grid)


def test_weights_are_known_by_value_alone():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    before = weights_fingerprint(net)
    assert weights_fingerprint(nn.ModuleDict({"wrapped": net}).double()) == before
    net[1].running_mean += 1e-3
    assert weights_fingerprint(net) != before


def test_the_root_is_the_nearest_project(project, monkeypatch):
    (project / "a/b").mkdir(parents=True)
    monkeypatch.chdir(project / "a/b")
    monkeypatch.setenv("HELDOUT_LEDGER", "elsewhere.jsonl")
    assert ledger.ledger_path(project) == project / "a/b/elsewhere.jsonl"
    monkeypatch.delenv("HELDOUT_LEDGER")
    assert ledger.ledger_path() == project / "test-ledger.jsonl"
    (project / "a/.git").mkdir()
    assert ledger.project_root() == project / "a"


def rival(path, name, reason, start):
    start.wait()
    for look in range(5):
        ledger.enter_look(path, ROWS, f"{name}-{look}", reason)


@pytest.mark.parametrize(("reason", "looks"), [(None, 1), ("a sweep", 30)])
def test_parallel_writers_lose_nothing_and_only_one_is_first(reason, looks):
    path, start = ledger.ledger_path(), fork.Barrier(6)
    rivals = [fork.Process(target=rival, args=(path, name, reason, start)) for name in range(6)]
    for process in rivals:
        process.start()
    for process in rivals:
        process.join()
    assert ledger.count_looks(ROWS, path) == len(path.read_text().splitlines()) == looks


def test_a_line_cut_anywhere_costs_no_other_entry():
    path = ledger.ledger_path()
    ledger.enter_look(path, ROWS, "first", None)
    ledger.enter_look(path, ROWS, "torn", "é")
    whole = path.read_bytes()
    for cut in range(whole.index(b"\n") + 1, len(whole) - 1, 19):
        path.write_bytes(whole[:cut])
        assert not ledger.enter_look(path, ROWS, "third", None)[0]
        ledger.enter_look(path, ROWS, "third", "why")
        assert [entry["weights"] for entry in ledger.read(path)] == ["first", "third"]


def writer(path):
    while True:
        ledger.enter_scores(path, "first", {str(name): time.time() for name in range(5000)})


def test_a_killed_writer_leaves_the_ledger_usable():
    path = ledger.ledger_path()
    ledger.enter_look(path, ROWS, "first", None)
    for kill in range(3):
        size, process = path.stat().st_size, fork.Process(target=writer, args=(path,))
        process.start()
        while path.stat().st_size == size:
            time.sleep(0.001)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert len(ledger.enter_look(path, ROWS, f"after {kill}", "why")[1]) == kill + 2


def test_the_ledger_holds_no_row_hash_and_does_not_grow_with_the_rows():
    path = ledger.ledger_path()
    for name, rows in {"a": range(100, 200), "b": range(1000, 101_000)}.items():
        ledger.enter_look(path, sketch(rows).fingerprint(), name, None)
    small, large = path.read_text().splitlines()
    assert len(large) - len(small) == len("100000") - len("100")
    assert json.loads(large)["test_set"].keys() == {"rows", "digest"}
    assert (path.parent / ".heldout/.gitignore").read_text().splitlines()[-1] == "*"


def test_a_guess_at_a_tiny_test_set_cannot_be_confirmed_and_its_look_still_counts(project):
    one_row, paths = sketch([7]).fingerprint(), [project / name / "ledger" for name in "ab"]
    here, elsewhere = (ledger.enter_look(path, one_row, "first", None)[1][0] for path in paths)
    assert here["test_set"] != elsewhere["test_set"]
    assert ledger.enter_look(paths[0], one_row, "first", None) == (True, [here])
    assert not ledger.enter_look(paths[0], one_row, "second", None)[0]


def test_a_clone_knows_the_same_test_set_and_says_what_it_cannot_compare(project):
    path, most = ledger.ledger_path(), sketch(range(450)).fingerprint()
    ledger.enter_look(path, ROWS, "first", None)
    shutil.rmtree(project / ".heldout")
    (note,) = ledger.caveats(most, "second", path)
    assert note.check == "looks-not-compared"
    assert ".heldout/test-sets" in note.fix
    assert not ledger.enter_look(path, ROWS, "second", None)[0]
    assert not ledger.enter_look(path, most, "second", None)[0]
    assert not ledger.caveats(most, "second", path)


def test_an_overlap_too_small_to_be_the_same_test_set_is_noted():
    path, later = ledger.ledger_path(), sketch(range(400, 900)).fingerprint()
    ledger.enter_look(path, ROWS, "first", None)
    assert ledger.enter_look(path, later, "second", None)[0]
    (note,) = ledger.caveats(later, "second", path)
    assert note.message.startswith("20.0% of these test rows")
    assert not ledger.caveats(sketch(range(900, 1000)).fingerprint(), "third", path)


def test_an_entry_in_the_first_format_loses_its_row_hashes_and_keeps_its_look(capsys):
    path = ledger.ledger_path()
    entry = {"format": 1, "event": "look", "time": "", "weights": "first", "reason": None}
    path.write_text(json.dumps(entry | {"partial": False, "test_set": ROWS}) + "\n")
    assert ledger.count_looks(ROWS) == 1
    assert not ledger.enter_look(path, sketch(range(450)).fingerprint(), "second", None)[0]
    assert ROWS["smallest"] not in path.read_text()
    assert "Earlier commits still hold" in capsys.readouterr().err
    assert ledger.count_looks(ROWS) == 1


def test_a_newer_format_is_refused():
    ledger.ledger_path().write_text('{"format": 3}\n')
    with pytest.raises(ledger.LedgerError, match="upgrade heldout"):
        ledger.count_looks(ROWS)


DAMAGE = {
    "cut": lambda text: text[:100] + text[text.index("\n") :],
    "cut at the end": lambda text: text[:100] + "\n",
    "pretty": lambda text: "".join(json.dumps(json.loads(x), indent=1) for x in text.splitlines()),
    "event": lambda text: text.replace('"look"', '"lock"'),
    "key": lambda text: text.replace('"format"', '"formal"', 1),
    "digest": lambda text: text.replace('"digest": "', '"digest": "../'),
    "no look": lambda text: text[text.index("\n") :],
    "one line": lambda text: text.replace("\n", ""),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_ledger_hands_out_no_new_look(damage):
    path = ledger.ledger_path()
    ledger.enter_look(path, ROWS, "first", None)
    ledger.enter_scores(path, "first", {"loss": 1.0})
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(ledger.LedgerError, match=r"line \d of .* is damaged"):
        ledger.enter_look(path, ROWS, "second", None)
    assert path.read_text() == damaged


def test_a_lock_that_is_never_freed_is_named(monkeypatch):
    monkeypatch.setattr(ledger, "LOCK_SECONDS", 0.05)
    path = ledger.ledger_path()
    held = FileLock(path.with_name(f".{path.name}.lock"))
    with held, pytest.raises(ledger.LedgerError, match=r"delete .*\.lock"):
        ledger.enter_look(path, ROWS, "first", None)


@pytest.mark.parametrize("marker", [ledger.NAME, "splits/data.split"])
def test_a_ledger_or_a_split_marks_a_project_and_a_run_belongs_where_it_lies(project, marker):
    (project / "copy/splits").mkdir(parents=True)
    (project / "copy" / marker).touch()
    assert ledger.project_root(project / "copy/runs/first") == project / "copy"
