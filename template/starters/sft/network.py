"""The network: any causal language model of transformers, named by `data.pretrained`.

Its arguments are keys of the recipe, as in `--model.lora=8` or `--model.dropout=0.1`.
"""

import torch.nn.functional as F
from heldout.models.causal_lm import CausalLM
from torch import Tensor


class Network(CausalLM):
    """`self.model` is the transformers model. To freeze or add layers, extend `__init__`."""

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of each token of a response, from logits shaped (tokens, vocabulary).

        Validation uses it too, so put what is only for training under `if self.training`.
        """
        return F.cross_entropy(logits, labels, reduction="none")
