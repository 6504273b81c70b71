"""Hugging Face's models at their published sizes, with random weights, which are as fast as trained ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from transformers.models.whisper.modeling_whisper import WhisperEncoder

TOKENS = 128


class LastState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).last_hidden_state


def text(batch, length=TOKENS):
    """Ids, and a mask that pads the end of the first sample."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - length // 8 :] = 0
    return torch.randint(30000, (batch, length)), mask


class Encoder(NamedTuple):
    kind: type
    config: Callable
    inputs: Callable  # from a batch size
    family: str  # as ONNX Runtime's optimiser calls it

    def model(self):
        torch.manual_seed(0)
        return LastState(self.kind(self.config())).eval()


ENCODERS = {
    "MiniLM": Encoder(
        hf.BertModel, lambda: hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536), text, "bert"
    ),
    "BERT-base": Encoder(hf.BertModel, hf.BertConfig, text, "bert"),
    "ViT-base": Encoder(hf.ViTModel, hf.ViTConfig, lambda batch: (torch.randn(batch, 3, 224, 224),), "vit"),
    "Whisper-tiny's encoder": Encoder(
        WhisperEncoder, hf.WhisperConfig, lambda batch: (torch.randn(batch, 80, 3000),), "bart"
    ),
}


def gpt2():
    torch.manual_seed(0)
    return hf.GPT2LMHeadModel(hf.GPT2Config()).eval()


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 4096}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_attention_heads=8, num_key_value_heads=4, use_cache=False, **sizes))
