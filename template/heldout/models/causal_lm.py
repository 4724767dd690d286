"""A pretrained causal language model, fine-tuned whole or through LoRA adapters."""

import hashlib
import json
import re
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.errors import UserError
from heldout.models import hub
from heldout.models.by_length import in_parts
from heldout.models.random_lm import located

NOT_SCORED = -100  # the label of a token that is not scored, as in transformers
# Adapters start from zero, and their best rate is about ten times that of full fine-tuning. So one
# optimizer.lr serves both, and a study can compare them.
LORA_LR_MULTIPLIER = 10.0
DROPOUT_KEY = re.compile(r"(?!classifier|summary).*(dropout|dropout_prob|dropout_rate|pdrop)")


class CausalLM(nn.Module):
    """Any causal language model of transformers. It returns each row's mean loss per scored token.

    Args:
        pretrained: A Hub id, a `save_pretrained` folder, or `tiny-random`.
        lora: The rank of the adapters on every linear layer but the output layer. With 0, there
            are no adapters and every weight is trained.
        dropout: The rate of every dropout that the architecture has.
        activation_checkpointing: Whether to compute each block's activations again in the
            backward pass, which takes a third more time and much less memory.
        revision: The model's commit on the Hub. heldout fills in this and the arguments below.
        sharded: Whether the weights stay in their file until FSDP takes this process's part.
        config: The transformers config, given when a run without adapters is loaded. The model
            is then built without weights, since the run's checkpoint has them all.
        checksum: The checksum of the base weights, given when a run with adapters is loaded.
            If `pretrained` now holds other weights, that is an error.

    Example:
        heldout train sft --data.source=pairs.jsonl --model.lora=8
    """

    validate_start = True  # validate before training, since the pretrained model is the one to beat

    def __init__(
        self,
        pretrained: str,
        lora: int = 0,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        revision: str | None = None,
        sharded: bool = False,
        config: dict[str, Any] | None = None,
        checksum: str | None = None,
    ) -> None:
        super().__init__()
        if lora < 0 or not 0 <= dropout < 1:
            raise ValueError(f"lora must be 0 or more, and dropout below 1: {lora=}, {dropout=}")
        self.lora = lora
        # In these two cases, the first `load_state_dict` uses the checkpoint's memory-mapped
        # tensors as the parameters. Copying them would double the memory, and would round them
        # if the model is still in half precision.
        self._may_adopt = sharded or bool(config)
        model = _empty(config) if config else _pretrained(located(pretrained), revision, dropout)
        if not sharded:
            model.float()
        if activation_checkpointing:
            # This method is deprecated, but not every transformers 5.x has its replacement.
            with warnings.catch_warnings(action="ignore"):
                model.gradient_checkpointing_enable({"use_reentrant": False})
        if lora:
            self.checksum = _checksum(model)
            if checksum not in (None, self.checksum):
                raise UserError(
                    f"{pretrained} no longer holds the weights that these adapters were trained "
                    "on.\n  Put that model back, or train a new run."
                )
            model = _with_adapters(model, lora)
            self.register_state_dict_post_hook(_leave_out_frozen)
        self.model = model
        self.train()  # transformers loads in eval mode, and Lightning's `fit` would leave it so

    def forward(self, tokens: Tensor) -> Tensor:
        """Return each row's mean loss per scored token, shaped (rows, 1).

        `tokens` is shaped (rows, 2, width) and padded on the right. `tokens[:, 0]` holds the ids,
        and `tokens[:, 1]` the labels, which are `NOT_SCORED` where a token has no loss. Rows of
        similar length go through the model together, to spend less work on padding.
        """
        # FSDP adds `unshard`. Its processes must make equally many passes, so each makes just one.
        if hasattr(self, "unshard"):
            return self._row_losses(tokens)
        places = torch.arange(1, tokens.shape[-1] + 1, device=tokens.device)
        lengths = (places * (tokens[:, 1] != NOT_SCORED)).amax(dim=1)
        return in_parts(self._row_losses, tokens, lengths.clamp(min=2))

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of each scored token, from logits shaped (tokens, vocabulary)."""
        return F.cross_entropy(logits, labels, reduction="none")

    def _row_losses(self, tokens: Tensor) -> Tensor:
        ids, labels = tokens[:, 0, :-1], tokens[:, 1, 1:]  # each token predicts the next
        scored = labels != NOT_SCORED
        logits = self._logits(ids, scored)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses = self.token_losses(logits, labels[scored])
        totals = losses.new_zeros(scored.shape).masked_scatter(scored, losses).sum(1, keepdim=True)
        return totals / scored.sum(1, keepdim=True).clamp(min=1)

    def _logits(self, ids: Tensor, scored: Tensor) -> Tensor:
        """Return the logits at the scored positions only, shaped (tokens, vocabulary).

        The output layer is the widest by far, so the other positions are dropped before it. A hook
        drops them, so that whatever the model does to its logits after that layer still applies.
        """

        def choose(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][scored][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(choose):
            # No token attends to the padding, which comes after it, so no mask is needed.
            return self.model(input_ids=ids, use_cache=False).logits[0]

    def sharding_units(self) -> list[nn.Module]:
        """The transformer blocks, each of which FSDP gathers by itself."""
        names = self.model._no_split_modules or ()
        return [part for part in self.model.modules() if type(part).__name__ in names]

    def merged(self) -> Any:
        """The plain transformers model. Adapters are merged into it, and cannot be used again."""
        return self.model.merge_and_unload() if self.lora else self.model

    def fitted_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that the checkpoint stores to rebuild this network."""
        if self.lora:
            return {"config": None, "checksum": self.checksum}
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        return {"config": config, "checksum": None}

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, own in self.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if not own.requires_grad:
                weights.setdefault(name, own)  # a checkpoint holds only the adapters
            elif self._may_adopt and _can_adopt(own, weights.get(name)):
                own.data = weights[name]
        self._may_adopt = False
        super()._load_from_state_dict(weights, prefix, *rest)


def _pretrained(name: str, revision: str | None, dropout: float) -> Any:
    """Load the model in its saved precision, so that its weights are memory-mapped, not read."""
    config = hub.load("AutoConfig", name, revision=revision)
    text = config.get_text_config()
    rates = [key for key in vars(text) if DROPOUT_KEY.fullmatch(key)]
    if dropout and not rates:
        raise UserError(f"{name} has no dropout layers.\n  Leave model.dropout out.")
    text.update(dict.fromkeys(rates, dropout))
    model = hub.load("AutoModelForCausalLM", name, revision=revision, config=config, dtype="auto")
    # transformers also builds encoders such as BERT under this name. They would see the answer.
    is_masked = type(config) in hub.extra("transformers").MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not getattr(config, "is_decoder", False):
        raise UserError(f"{name} is no causal language model.\n  Choose another data.pretrained.")
    return model


def _empty(config: dict[str, Any]) -> Any:
    """A model whose weights are yet to be loaded, and take no memory until then."""
    transformers = hub.extra("transformers")
    settings = transformers.AutoConfig.for_model(**config)
    with hub.extra("transformers.initialization").no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            settings, trust_remote_code=False, dtype=torch.float32
        )
    model.tie_weights()
    return model


def _with_adapters(model: Any, rank: int) -> Any:
    peft = hub.extra("peft")
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    # peft warns about GPT-2's transposed layers, although it handles them correctly.
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, settings)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            # Initialize again in float32. peft rounded the first values to the base weights' dtype.
            layer.reset_lora_parameters("default", True)
            layer.lora_A.lr_multiplier = layer.lora_B.lr_multiplier = LORA_LR_MULTIPLIER
    return adapted


def _can_adopt(own: Tensor, given: Tensor | None) -> bool:
    """Whether `given` can replace the data of the parameter `own`, with no precision lost.

    Both must be on the CPU, and `own` must not be sharded. Their dtypes may differ only if `own`
    is narrower than float32.
    """
    if given is None or type(own) is not nn.Parameter or not (own.is_cpu and given.is_cpu):
        return False
    return own.shape == given.shape and (own.dtype == given.dtype or own.element_size() < 4)


def _checksum(model: nn.Module) -> str:
    """Hash the first few values of each weight, which any further training would change."""
    samples = torch.cat([weight.detach().flatten()[:16].float() for weight in model.parameters()])
    return hashlib.sha256(samples.numpy().tobytes()).hexdigest()[:16]


def _leave_out_frozen(net: nn.Module, weights: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, weight in net.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if not weight.requires_grad:
            del weights[name]
