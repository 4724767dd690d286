"""A tiny language model with random weights, for trying the `sft` recipe without a download."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from heldout.files import Place
from heldout.models import hub

TINY_RANDOM = "tiny-random"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|start|>' + message['role'] + '\\n' + message['content'] + '<|end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)


def located(name: str) -> str:
    """The name to load a model by. `tiny-random` gives a cached folder, made on first use."""
    if name != TINY_RANDOM or Path(name).is_dir():
        return name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "heldout")
    folder = cache / TINY_RANDOM
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            made = save_random_model(Path(scratch, TINY_RANDOM), width=64)
            with suppress(OSError):  # another process was quicker
                made.rename(folder)
    return str(folder)


def save_random_model(
    folder: Place, texts: Iterable[str] = (), width: int = 32, layers: int = 2, chat: bool = True
) -> Path:
    """Write a Llama and its tokenizer to `folder`, which `data.pretrained` can then name.

    Args:
        folder: Where to write it.
        texts: The tokenizer learns its words from these, and spells any others out in bytes.
        width: The size of the hidden states, a multiple of 16.
        layers: The number of transformer blocks.
        chat: Whether the tokenizer has a chat template.
    """
    transformers, tokenizers = hub.extra("transformers"), hub.extra("tokenizers")
    bytewise = tokenizers.ByteLevelBPETokenizer()
    bytewise.train_from_iterator(
        texts, vocab_size=1000, special_tokens=["<|end|>", "<|start|>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bytewise.to_str()),
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 16,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng([]), hub.quietly():
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return Path(folder)
