"""The loss and the gradient are those of the mean over tokens, however the rows are divided."""

import shutil

import pytest
import torch
import transformers

from heldout.errors import UserError
from heldout.models.causal_lm import CausalLM
from heldout.runs.store.folder import Run
from tests.runs.samples import assert_same_run, weights
from tests.runs.two_processes import in_two_processes
from tests.sft.samples import EXACT, fit, plain_loss, rows_in
from tests.sft.two_processes import ACCUMULATED, ADAPTED

pytestmark = pytest.mark.xdist_group("sft")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},  # has learned positions, and dropout
    "gemma2": GEMMA | {"final_logit_softcapping": 0.1},  # changes its logits after the last layer
}


def random_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(kind)
    return model.eval()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_rows_loss_is_that_of_transformers_on_the_row_alone(kind):
    torch.manual_seed(0)
    model, lengths = random_model(kind, **ARCHITECTURES[kind]), [200, 4, 9, 150, 7]
    tokens = torch.randint(50, (5, 1, 200)).repeat(1, 2, 1)
    tokens[:, 1, :3] = tokens[:, 1, 5] = -100
    for row, length in zip(tokens, lengths, strict=True):
        row[1, length:] = -100
    rows = [row[:, None, :length] for row, length in zip(tokens, lengths, strict=True)]
    expected = torch.stack([model(ids, labels=labels).loss for ids, labels in rows])
    net, widths = CausalLM(kind), []
    net.model.lm_head.register_forward_hook(lambda *call: widths.append(call[2].shape[:2].numel()))
    torch.testing.assert_close(net(tokens)[:, 0], expected)  # in train mode, too: no dropout
    assert len(widths) > 1
    assert sum(widths) == (tokens[:, 1] >= 0).sum()


def test_dropout_acts_in_training_alone():
    random_model("gpt2", **ARCHITECTURES["gpt2"])
    net, tokens = CausalLM("gpt2", dropout=0.3), torch.randint(50, (2, 2, 9))
    assert not torch.equal(net(tokens), net(tokens))
    assert torch.equal(net.eval()(tokens), CausalLM("gpt2")(tokens))


def test_an_encoder_that_would_see_the_answer_is_refused():
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained("bert")
    with pytest.raises(UserError, match="no causal language model"):
        CausalLM("bert")


@pytest.fixture(scope="module")
def runs(sft_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(sft_folder)
        shutil.copytree("tiny", "half")
        model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
        model.bfloat16().save_pretrained("half")
        fit("one", EXACT)
        fit("accumulated", EXACT | ACCUMULATED)
        fit("adapted-one", ADAPTED)
        for code, output in in_two_processes("-m", "tests.sft.two_processes"):
            assert code == 0, output
    return lambda name: Run.open(sft_folder / name)


@pytest.mark.parametrize("name", ["accumulated", "ddp", "fsdp"])
def test_the_weights_do_not_depend_on_accumulation_or_processes(runs, name):
    assert runs("one").summary["val"]["loss"] < runs("one").summary["trivial"]["loss"]
    assert_same_run(runs(name), runs("one"), tolerance=1e-9)


@pytest.mark.parametrize("name", ["one", "ddp", "fsdp"])
def test_trivial_is_the_pretrained_models_mean_over_all_validation_tokens(runs, sft_folder, name):
    expected = plain_loss(sft_folder / "tiny", rows_in(runs(name), "val"))
    assert runs(name).summary["trivial"]["loss"] == pytest.approx(expected, abs=1e-5)


def test_sharded_adapters_on_a_half_precision_model_train_as_in_one_process(runs):
    assert_same_run(runs("adapted"), runs("adapted-one"), tolerance=1e-4)
    assert all("lora_" in name for name in weights(runs("adapted").last))


def test_tied_weights_are_saved_once_under_fsdp(runs):
    saved = weights(runs("fsdp").best)
    head, embeddings = (
        saved["net.model.lm_head.weight"],
        saved["net.model.model.embed_tokens.weight"],
    )
    assert head.data_ptr() == embeddings.data_ptr()
