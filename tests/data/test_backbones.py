import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

import heldout
from heldout import recipe
from heldout.errors import UserError
from heldout.models.backbone import PretrainedImages
from heldout.models.head_first import _features, fit_linear
from heldout.runs.fit.signals import Interrupted
from heldout.runs.train import resume, train
from tests.data.test_images import fit, noise, save, stored
from tests.runs.own import At
from tests.runs.samples import assert_same_run

transformers = pytest.importorskip("transformers")


def tiny(kind="resnet"):
    """A backbone with random weights, saved as a user's own would be."""
    torch.manual_seed(0)
    sizes = {
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "dinov2": {"hidden_size": 12, "num_hidden_layers": 1, "image_size": 28},
        "vit": {"hidden_size": 12, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes[kind])
    transformers.AutoModel.from_config(config).save_pretrained(kind)
    own = {"size": {"shortest_edge": 32}, "crop_size": 28, "image_mean": 0.4, "image_std": 0.2}
    Path(kind, "preprocessor_config.json").write_text(json.dumps(own))
    return str(Path(kind).absolute())


def red_and_blue(lr, l1=0.0):
    for seed in range(60):
        pixels = noise(12, 16, 3, seed=seed) // 2
        pixels[..., 2 * (seed % 2)] += 60
        save(f"data/{('red', 'blue')[seed % 2]}/{seed}.png", pixels)
    keys = {"data.source": "data", "data.pretrained": tiny(), "data.batch_size": 16}
    return recipe.load(
        ["images"], keys | {"optimizer": {"lr": lr, "l1": l1}, "trainer.max_epochs": 2}
    )


def test_images_get_the_backbones_own_size_and_normalization():
    rows = stored(np.full((2, 5, 9), 153, np.uint8))
    x = fit(rows, pretrained=tiny()).inputs(rows, np.arange(2)).take(torch.arange(2))
    torch.testing.assert_close(x, torch.full((2, 3, 28, 28), (0.6 - 0.4) / 0.2))


@pytest.mark.parametrize("kind", ["resnet", "dinov2", "vit"])
def test_training_reaches_every_trainable_weight_and_no_running_statistic(kind):
    net = PretrainedImages((3, 28, 28), 2, tiny(kind)).eval().train()
    before = [buffer.clone() for buffer in net.buffers()]
    net(torch.randn(2, 3, 28, 28)).sum().backward()
    assert all(weight.grad is not None for weight in net.parameters() if weight.requires_grad)
    torch.testing.assert_close(list(net.buffers()), before)


def test_a_size_that_the_backbone_cannot_take_is_explained():
    with pytest.raises(UserError, match="image_size"):
        PretrainedImages((3, 56, 56), 2, tiny("vit"))


@pytest.mark.parametrize("signal", [0.0, 3.0])
def test_a_head_is_as_confident_as_new_rows_warrant(signal):
    torch.manual_seed(0)
    y = torch.arange(1100) % 2
    x = 100 + torch.randn(1100, 200) + signal * y[:, None] * (torch.arange(200) < 10)

    def loss(outputs, rows):
        return torch.nn.functional.cross_entropy(outputs, y[rows])

    weight, bias = fit_linear(x[:100], 2, loss, torch.arange(100) % 5 == 4)
    assert loss(x[100:] @ weight.T + bias, slice(100, None)) < (0.05 if signal else 0.72)


def test_fine_tuning_that_does_harm_is_not_kept():
    run = train(red_and_blue(lr=0.3, l1=1000.0), quiet=True)
    assert [row["step"] for row in run.history] == [0, 3, 6]
    assert run.summary["val"]["loss"] == run.history[0]["val/loss"] < run.history[-1]["val/loss"]
    assert run.summary["val"]["accuracy"] == 1
    kept, first = (
        heldout.load(run.path).net.encoder,
        transformers.AutoModel.from_pretrained("resnet"),
    )
    torch.testing.assert_close(kept.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_run_resumes_and_predicts_from_its_folder_alone():
    whole = train(keys := red_and_blue(lr=1e-4), "whole", quiet=True)
    warned = {found["check"] for found in whole.summary["findings"] if found["severity"] != "note"}
    assert warned <= {"target-in-inputs"}  # the colour does give the class away
    with pytest.raises(Interrupted):
        train(keys, "stopped", callbacks=[At(1, "SIGTERM")], quiet=True)
    shutil.rmtree("resnet")
    assert_same_run(resumed := resume("stopped", quiet=True), whole)
    assert set(heldout.predict(resumed, "data/red")["prediction"].to_pylist()) == {"red"}


def test_features_outlive_the_buffer_that_a_cuda_graph_reuses():
    buffer = torch.zeros(1, 1)

    class Reusing(torch.nn.Module):
        def forward(self, inputs, features):
            return buffer.copy_(inputs)

    trainer = Trainer(accelerator="cpu", logger=False)
    batches = [(torch.full((1, 1), value), torch.zeros(1)) for value in (1.0, 2.0)]
    features, _ = _features(trainer, SimpleNamespace(net=Reusing()), batches)
    assert features.tolist() == [[1], [2]]
