"""Whole models against eager code, with nothing left to torch."""

import copy

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, in_double, torch
from tests.frontends.torch.interpreted import interpreting
from tests.frontends.torch.models import MODELS, made, text, transformers
from tests.sweeps import slow

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _fresh():
    fresh_start()


def cases(names, *quick):
    return [name if name in quick else slow(name) for name in names]


def floats_of(tree):
    return [x for x in torch.utils._pytree.tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


def doubled(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


@torch.no_grad()
def check_inference(model, inputs, rounding=1e-4, **options):
    results = floats_of(compiled(model.eval(), **options)(**inputs))
    assert results
    for actual, exact in zip(results, floats_of(in_double(model)(**doubled(inputs))), strict=True):
        assert_close(actual, exact, rounding)


def check_gradients(model, exact, rounding):
    """A gradient that is 0 in theory, such as that of the keys' bias, is only as exact as its neighbours."""
    pairs = [(x.grad, y.grad) for x, y in zip(model.parameters(), exact.parameters()) if y.grad is not None]
    floor = torch.cat([expected.flatten() for _, expected in pairs]).square().mean().sqrt().item()
    for actual, expected in pairs:
        scale = max(expected.square().mean().sqrt().item(), floor / 10)
        torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=rounding * scale)


@pytest.mark.parametrize("name", cases(MODELS, "BERT"))
def test_inference(name):
    model, inputs = made(name)
    check_inference(model, inputs())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_on_the_reference(name):
    """Evaluation turns off dropout, whose masks are not eager's."""
    model, inputs = made(name)
    exact, given = in_double(model.eval()), inputs()
    with interpreting() as tally:
        results, expected = floats_of(compiled(model)(**given)), floats_of(exact(**doubled(given)))
        weights = [torch.randn_like(y) for y in results]
        for some in (results, expected):
            sum((y * weight).sum() for y, weight in zip(some, weights, strict=True)).backward()
    assert tally.taken and not tally.left
    for pair in zip(results, expected):
        assert_close(*pair, 1e-4)
    check_gradients(model, exact, 1e-3)


@pytest.mark.parametrize("name", cases(["Llama", "Swin", "UNet"], "Llama"))
def test_training_with_adamw(name):
    """A large epsilon keeps AdamW from magnifying the rounding in a gradient that is nearly 0."""
    model, inputs = made(name)
    exact, given, before = in_double(model.train()), inputs(), copy.deepcopy(model)
    optimizer, eager = (torch.optim.AdamW(x.parameters(), 0.01, eps=1e-3, weight_decay=0.1) for x in (model, exact))
    fast, step = compiled(model), compiled(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad(), eager.zero_grad()
        losses = fast(**given)["loss"], exact(**doubled(given))["loss"]
        torch.autograd.backward(losses)
        assert_close(*losses, 1e-4)
        check_gradients(model, exact, 2e-3)
        step(), eager.step()
    for actual, expected, start in zip(model.parameters(), exact.parameters(), before.parameters()):
        torch.testing.assert_close((actual - start).double(), expected - start, rtol=2e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "T5", "ViT", "DETR", "Whisper"])
def test_training_with_dropout_leaves_nothing_to_torch(name):
    model, inputs = made(name)
    with interpreting() as tally:
        sum(y.sum() for y in floats_of(compiled(model.train())(**inputs()))).backward()
    assert tally.taken and not tally.left


def check_generation(model, inputs, **settings):
    settings |= {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.eval().generate(**inputs, **settings)
    model.forward = compiled(model.forward)
    actual = model.generate(**inputs, **settings)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("GPT-2", {}), ("Llama", {"num_beams": 2}), ("Llama", {"cache_implementation": "static"}), ("T5", {})],
    ids=str,
)
def test_generate_gives_the_same_tokens(name, settings):
    left_padded = {key: x.flip(1) for key, x in text().items()}
    check_generation(made(name)[0], left_padded, decoder_start_token_id=0, **settings)


def pictures(size):
    return {"pixel_values": torch.randn(1, 3, size, size)}


PRETRAINED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", lambda: text(12, 30000)),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", lambda: text(12, 30000)),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        lambda: text(12, 30000) | {"decoder_input_ids": text()["input_ids"]},
    ),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda: pictures(224)),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", lambda: pictures(128)),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {
            "input_features": torch.randn(1, 80, 3000),
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
        },
    ),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", lambda: {"input_values": torch.randn(1, 8000)}),
}


def pretrained(kind, name):
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except (OSError, ImportError) as error:
        pytest.skip(f"{name} cannot be loaded here: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models(name):
    kind, inputs = PRETRAINED[name]
    check_inference(pretrained(kind, name), inputs(), 2e-3, prepare_weights=True)


@pytest.mark.slow
def test_pretrained_gpt2_generates_the_same_tokens():
    name = "openai-community/gpt2"
    prompt = pretrained("AutoTokenizer", name)("A compiler for neural networks", return_tensors="pt")
    check_generation(pretrained("AutoModelForCausalLM", name), dict(prompt))
