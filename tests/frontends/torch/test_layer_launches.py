"""The launches that a layer of Hugging Face's transformers takes on gfx942, with the finish of every split."""

import pytest

from tests.frontends.torch.helpers import assert_close, compiled, fresh_start, in_double, recorded, torch

transformers = pytest.importorskip("transformers", reason="the layers are Hugging Face's own")

WIDTHS = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "vocab_size": 50}
MOST = {"BERT": 7, "Llama": 7}


def model_of(name, layers):
    if name == "BERT":
        return transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **WIDTHS))
    return transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=2, **WIDTHS))


def launches(folder, name, layers, **options):
    fresh_start()
    model, tokens = model_of(name, layers).eval(), torch.randint(0, 50, (2, 24))
    with torch.no_grad():
        result = compiled(model, device="gfx942", record=str(folder), **options)(tokens)
        assert_close(result.last_hidden_state, in_double(model)(tokens).last_hidden_state)
    (graph,) = recorded(folder, "inference", "gfx942")
    return len(graph._plan().steps)


CASES = [(name, kind) for name in MOST for kind in ("default", "prepare_weights", "dynamic")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_further_layer(tmp_path, name, kind):
    options = {} if kind == "default" else {kind: True}
    fewer, more = (launches(tmp_path / str(layers), name, layers, **options) for layers in (2, 3))
    assert more - fewer == MOST[name]
