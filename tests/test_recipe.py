import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from heldout import UserError, recipe
from heldout.cli import main


def test_later_recipes_lie_over_earlier_ones_and_flags_over_all():
    Path("mine.yaml").write_text("optimizer: {lr: 1e-3}\nmodel.width: 8\nseed: 5")
    merged = recipe.load(["digits", "mine.yaml", "ddp"], {"seed": "0", "model.depth": "3"})
    assert (merged.seed, merged.optimizer.lr, merged.data.source) == (0, 0.001, "digits")
    assert merged.model["init_args"].items() >= {"width": 8, "depth": 3}.items()
    assert merged.trainer.items() >= {"strategy": "ddp", "max_epochs": 30}.items()


def test_an_overlay_alone_lies_over_a_task():
    assert recipe.load(["fsdp"]).data.source == "digits"
    own = recipe.load(["ddp"], {"data.source": "a.csv"})
    assert own.model == recipe.load(["table"]).model


def test_a_recipe_may_name_its_base():
    Path("recipes").mkdir()
    Path("recipes/table.yaml").write_text("base: table\ndata: {target: y}")
    merged = recipe.load(["table"])
    assert merged.data.target == "y"
    assert merged.model["class_path"].endswith("MLP")


def test_another_class_does_not_inherit_arguments():
    merged = recipe.load(["digits"], {"model": "mine.Net", "model.init_args.size": "2"})
    assert merged.model == {"class_path": "mine.Net", "init_args": {"size": 2}}


@pytest.mark.parametrize("name", ["007", "yes", "1e3", "a: b", "price [$]"])
def test_a_column_name_stays_as_typed(name):
    data = recipe.load(["table"], {"data.target": name, "data.group": name}).data
    assert (data.target, data.group) == (name, name)


@pytest.mark.parametrize("name", ["zip", "Sepal.Length", "2020", "a b", "class_path", "C++"])
def test_any_column_can_be_named_in_data_columns(name):
    made = recipe.load(["table"], {f"data.columns.{name}": "category", "data.columns.x": "number"})
    assert made.data.columns == {name: "category", "x": "number"}
    assert recipe.changed(made, recipe.flat(made)) == made


@pytest.mark.parametrize("typed", ["a,b", "[a, b]", '["a","b"]', ["a", "b"]])
def test_lists_as_people_type_them(typed):
    assert recipe.load(["table"], {"data.drop": typed}).data.drop == ["a", "b"]


@pytest.mark.parametrize("typed", ["[a b.csv,c.csv]", '["a b.csv", "c.csv"]', ["a b.csv", "c.csv"]])
def test_a_source_may_be_several_files(typed):
    assert recipe.load(["table"], {"data.source": typed}).data.source == ["a b.csv", "c.csv"]


def test_print_config_is_itself_a_recipe(capsys):
    main(["train", "digits", "--optimizer.lr", "1e-5", "--data.augment=false", "--print_config"])
    Path("printed.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["data"]["augment"] is False
    assert recipe.load(["printed.yaml"]).optimizer.lr == 1e-5


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("trian", "'train'"),
        ("train digts", "'digits'"),
        ("train --optimizer.lrr=1", "'optimizer.lr'"),
        ("train --optimiser.lr=1", "'optimizer.lr'"),
        ("train --lr=1", "'optimizer.lr'"),
        ("train --trainer.max_epoch=1", "'trainer.max_epochs'"),
        ("train --model.widht=1", "'model.width'"),
        ("train --model=heldout.models.mlp.MPL", "'MLP'"),
        ("train --model=nowhere.Net", "cannot import"),
        ("train --model.width=wide", "model.width cannot be 'wide'"),
        ("train --data.target=digt", "'digit'"),
        ("train --seed=abc", "It takes int"),
        ("train --optimizer.name=adam", "adamw"),
        ("train --optimizer.lr=-1", "0 or more"),
        ("train --optimizer.exempt=nothing*", "nothing*"),
        ("train --trainer.precision=12", "trainer.precision"),
        ("train --trainer.callbacks+={class_path:Timr}", "trainer.callbacks"),
        ("train --stopping.monitor=val/acc", "val/accuracy"),
        ("train --seed", "no value"),
        ("final nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_few_lines(words, expected, capsys):
    with pytest.raises(SystemExit) as exit:
        main(words.split())
    message = capsys.readouterr().err
    assert exit.value.code != 0
    assert expected in message
    assert len(message.splitlines()) <= 3


def test_a_broken_file_is_named():
    Path("bad.yaml").write_text("data: {target: y\nseed: 1")
    with pytest.raises(UserError, match=r"bad\.yaml is not YAML"):
        recipe.load(["bad.yaml"])


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["train", "--sed=1"]])
def test_help_and_typos_do_not_wait_for_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "heldout", *words]
    imported = subprocess.run(command, capture_output=True, text=True).stderr
    assert "heldout.cli" in imported
    assert " torch" not in imported
