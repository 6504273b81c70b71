"""Published ONNX files, and architectures with random weights as either of torch's exporters writes them."""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

EXPORTERS = ("script", "dynamo")


class Wrapped(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


class Export(NamedTuple):
    model: torch.nn.Module
    axes: dict  # for each input, its named axes
    feed: Callable  # from sizes, by name
    traced: dict  # the sizes to export at


def _floats(*dims):
    return np.random.default_rng(0).standard_normal(dims, np.float32)


def _ids(*dims):
    return np.random.default_rng(0).integers(1, 100, dims)


def _resnet_config(is_small, **more):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64, 64, 128], "depths": [1, 2, 1, 1]} if is_small else {}
    return hf.ResNetConfig(**sizes, **more)


def resnet(is_small):
    model = hf.ResNetForImageClassification(_resnet_config(is_small, num_labels=1000))
    return Export(
        Wrapped(model, lambda m, x: m(x).logits),
        {"pixels": {0: "batch", 2: "height", 3: "width"}},
        lambda batch, height=224, width=224: {"pixels": _floats(batch, 3, height, width)},
        {"batch": 2},
    )


def vit(is_small):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = hf.ViTForImageClassification(hf.ViTConfig(**sizes if is_small else {}, num_labels=1000))
    return Export(
        Wrapped(model, lambda m, x: m(x).logits),
        {"pixels": {0: "batch"}},
        lambda batch: {"pixels": _floats(batch, 3, 224, 224)},
        {"batch": 2},
    )


def detr(is_small):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    backbone = _resnet_config(is_small, out_features=["stage4"])
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **sizes if is_small else {}))

    def feed(batch, height=320, width=416):
        mask = np.ones((batch, height, width), np.int64)
        mask[0, :, width - width // 4 :] = 0
        return {"pixels": _floats(batch, 3, height, width), "mask": mask}

    return Export(
        Wrapped(model, lambda m, x, mask: ((found := m(x, mask)).logits, found.pred_boxes)),
        {"pixels": {0: "batch", 2: "height", 3: "width"}, "mask": {0: "batch", 1: "height", 2: "width"}},
        feed,
        {"batch": 2},
    )


def whisper(is_small):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return Export(
        Wrapped(
            hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes if is_small else {})),
            lambda m, x, ids: m(x, None, ids, torch.ones_like(ids), use_cache=False).logits,
        ),
        {"features": {0: "batch"}, "ids": {0: "batch", 1: "length"}},
        lambda batch, length=8: {"features": _floats(batch, 80, 3000), "ids": _ids(batch, length)},
        {"batch": 2},
    )


def gpt2(is_small):
    config = hf.GPT2Config(**{"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 1000} if is_small else {})
    names = [f"{part}{layer}" for layer in range(config.n_layer) for part in ("key", "value")]

    def call(model, ids, mask, positions, *past):
        cache = hf.DynamicCache(config=config)
        for layer in range(config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def feed(batch, length, past):
        given = {"ids": _ids(batch, length), "mask": np.ones((batch, past + length), np.int64)}
        given["positions"] = np.tile(np.arange(past, past + length), (batch, 1))
        return given | {name: _floats(batch, config.n_head, past, config.n_embd // config.n_head) for name in names}

    axes = {"ids": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "total"}, "positions": {0: "batch", 1: "length"}}
    axes |= {name: {0: "batch", 2: "past"} for name in names}
    return Export(Wrapped(hf.GPT2LMHeadModel(config), call), axes, feed, {"batch": 2, "length": 3, "past": 5})


MODELS = {"resnet": resnet, "vit": vit, "detr": detr, "whisper": whisper, "gpt2": gpt2}


def exported(name, exporter, folder, is_small=True):
    """The file, which is written unless it is there, and the function that makes feeds for it."""
    path = folder / f"{name}-{exporter}{'-small' * is_small}.onnx"
    torch.manual_seed(0)
    with torch.device("meta" if path.exists() else "cpu"):
        export = MODELS[name](is_small)
    if not path.exists():
        inputs = tuple(map(torch.from_numpy, export.feed(**export.traced).values()))
        if exporter == "script":
            options = {"dynamo": False, "dynamic_axes": export.axes, "opset_version": 17}
        else:
            options = {"dynamo": True, "dynamic_shapes": (tuple(export.axes.values()),), "verbose": False}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(export.model.eval(), inputs, path, input_names=list(export.axes), **options)
    return path, export.feed


def _sentences(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length - length // 4 :] = 0
    return {"input_ids": _ids(batch, length) + 2000, "attention_mask": mask, "token_type_ids": 0 * mask}


def _phonemes(length):
    """With both noise scales at 0, so that the result does not depend on random numbers."""
    return {"input": _ids(1, length), "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _sentences),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _sentences),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", _phonemes),
}


def published(name):
    """As `exported`, from the Hugging Face hub."""
    repository, file, feed = PUBLISHED[name]
    return hf_hub_download(repository, file), feed
