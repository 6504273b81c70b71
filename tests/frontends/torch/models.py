"""Whole models from small random configurations, each with a function that makes its inputs."""

import math

import pytest

from tests.frontends.torch.helpers import torch

transformers = pytest.importorskip("transformers", reason="the test extra has transformers")
nn, F = torch.nn, torch.nn.functional

WORDS = 50
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
ENCODER = SIZES | {"vocab_size": WORDS, "max_position_embeddings": 40}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BOTH = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
T5 = {"vocab_size": WORDS, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
SPEECH = SIZES | {"vocab_size": WORDS, "conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}


def text(length=9, words=WORDS):
    """The second sentence is padded."""
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    return {"input_ids": torch.randint(3, words, (2, length)) * mask, "attention_mask": mask}


def labelled_text():
    given = text()
    return given | {"labels": given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, WORDS, (2, 5))}


def image(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def masked_image():
    mask = torch.ones(2, 32, 32, dtype=torch.int64)
    mask[1, 20:] = 0
    return image(32) | {"pixel_mask": mask}


def sound():
    return {
        "input_values": torch.randn(2, 200),
        "attention_mask": (torch.arange(200) < torch.tensor([[200], [150]])).long(),
    }


class Block(nn.Module):
    def __init__(self, inputs, outputs, times):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm, self.second = nn.GroupNorm(4, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time, self.skip = nn.Linear(times, 2 * outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        scale, shift = self.time(F.silu(time))[:, :, None, None].chunk(2, 1)
        return self.skip(x) + self.second(F.silu(self.norm(self.first(x)) * (1 + scale) + shift))


class CrossAttention(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.norm, self.q, self.kv = nn.GroupNorm(4, width), nn.Linear(width, width), nn.Linear(context, 2 * width)
        self.inner, self.gated, self.out = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x, context):
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = (z.unflatten(2, (2, -1)).transpose(1, 2) for z in (self.q(pixels), *self.kv(context).chunk(2, 2)))
        pixels = pixels + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        value, gate = self.gated(self.inner(pixels)).chunk(2, 2)
        return x + self.out(value * F.gelu(gate)).transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    """A diffusion model's denoiser, conditioned on the step and on text. Its loss is that of predicting the noise."""

    def __init__(self, width=8):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
        self.enter, self.down = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, width, 3, 2)
        self.before, self.after = Block(width, width, width), Block(2 * width, width, width)
        self.middle = CrossAttention(width, 12)
        self.leave = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, 4, 3, padding=1))
        self.register_buffer("kept", torch.linspace(0.999, 0.98, 100).cumprod(0))

    def forward(self, sample, noise, step, context):
        kept, half = self.kept[step].view(-1, 1, 1, 1), self.enter.out_channels // 2
        angles = step[:, None].to(sample.dtype) * torch.exp(
            -math.log(10000) * torch.arange(half, dtype=sample.dtype) / half
        )
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        skip = self.before(self.enter(kept.sqrt() * sample + (1 - kept).sqrt() * noise), time)
        x = self.middle(self.down(F.pad(skip, (0, 1, 0, 1))), context)
        predicted = self.leave(self.after(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1), time))
        return {"loss": F.mse_loss(predicted, noise), "sample": predicted}


def noisy():
    sample, noise = torch.randn(2, 2, 4, 8, 8)
    return {"sample": sample, "noise": noise, "step": torch.randint(100, (2,)), "context": torch.randn(2, 5, 12)}


def named(name, inputs, **settings):
    def make():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**{key: x() if callable(x) else x for key, x in settings.items()}))

    return make, inputs


def backbone():
    return transformers.ResNetConfig(**BACKBONE, out_features=["stage2"])


def transcription():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(3, WORDS, (2, 5))}


def labelled_image(size=16):
    return image(size) | {"labels": torch.tensor([1, 0])}


SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
MODELS = {
    "BERT": named("BertModel", text, **ENCODER),
    "GPT-2": named("GPT2LMHeadModel", labelled_text, **TOKENS, vocab_size=WORDS, n_embd=32, n_layer=1, n_head=2),
    "T5": named("T5ForConditionalGeneration", translation, **T5),
    "ViT": named("ViTForImageClassification", labelled_image, **VISION),
    "DETR": named("DetrForObjectDetection", masked_image, **BOTH, backbone_config=backbone, num_queries=5),
    "Whisper": named(
        "WhisperForConditionalGeneration",
        transcription,
        **BOTH,
        **TOKENS,
        vocab_size=WORDS,
        num_mel_bins=8,
        max_source_positions=10,
    ),
    "wav2vec2": named("Wav2Vec2ForCTC", sound, **SPEECH),
    "Llama": named("LlamaForCausalLM", labelled_text, **DECODER),
    "Swin": named("SwinForImageClassification", labelled_image, **SWIN, drop_path_rate=0.0),
    "UNet": (UNet, noisy),
    **{name: named(f"{name}Model", text, **ENCODER) for name in ("Roberta", "MPNet", "Electra", "RoFormer")},
    "ALBERT": named("AlbertModel", text, **ENCODER, embedding_size=16),
    "DeBERTa": named(
        "DebertaV2Model", text, **ENCODER, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "ModernBERT": named(
        "ModernBertModel",
        text,
        **ENCODER | {"num_hidden_layers": 2},
        **TOKENS,
        local_attention=4,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "DistilBERT": named(
        "DistilBertForQuestionAnswering", text, vocab_size=WORDS, dim=32, hidden_dim=48, n_layers=1, n_heads=2
    ),
    "BART": named("BartForConditionalGeneration", labelled_text, **BOTH, vocab_size=WORDS),
    "Marian": named("MarianMTModel", translation, **BOTH, **TOKENS, vocab_size=WORDS),
    **{
        name: named(f"{name}ForCausalLM", labelled_text, **DECODER)
        for name in ("Qwen2", "Qwen3", "Gemma", "Phi", "Phi3", "Olmo2")
    },
    **{name: named(f"{name}ForCausalLM", labelled_text, **DECODER, sliding_window=4) for name in ("Mistral", "Gemma2")},
    "GPT-NeoX": named("GPTNeoXForCausalLM", labelled_text, **ENCODER),
    "GPT-J": named(
        "GPTJForCausalLM", labelled_text, **TOKENS, vocab_size=WORDS, n_embd=32, n_layer=1, n_head=2, rotary_dim=8
    ),
    "OPT": named("OPTForCausalLM", labelled_text, **ENCODER, ffn_dim=48, word_embed_proj_dim=32),
    "BLOOM": named("BloomForCausalLM", labelled_text, vocab_size=WORDS, hidden_size=32, n_layer=1, n_head=2),
    "Llama classifier": named("LlamaForSequenceClassification", text, **DECODER),
    "CLIP": named(
        "CLIPModel", lambda: text() | image(), text_config=ENCODER | TOKENS, vision_config=VISION, projection_dim=8
    ),
    "SigLIP": named("SiglipModel", lambda: text() | image(), text_config=ENCODER | TOKENS, vision_config=VISION),
    "DINOv2": named("Dinov2Model", lambda: image(24), **VISION),
    "BEiT": named("BeitModel", image, **VISION, use_relative_position_bias=True),
    "Swin V2": named("Swinv2Model", image, **SWIN),
    "ConvNeXt": named("ConvNextModel", image, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "ConvNeXt V2": named("ConvNextV2Model", image, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "MobileNet": named(
        "MobileNetV2Model", lambda: image(32), depth_multiplier=0.1, finegrained_output=False, initializer_range=0.3
    ),
    "SegFormer": named(
        "SegformerForSemanticSegmentation",
        lambda: image(32),
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
    ),
    "HuBERT": named("HubertModel", sound, **SPEECH),
    "WavLM": named("WavLMModel", sound, **SPEECH),
}


def made(name):
    """Biases and norms start at 0 and 1, which would hide a mistake."""
    make, inputs = MODELS[name]
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model, inputs
