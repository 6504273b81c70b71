"""Sentence embeddings from an ONNX file, with no torch. With a bundle it needs no compiler either.

pip install 'dnnjit[onnx]' 'tokenizers<1' huggingface_hub
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
dnnjit warm minilm/onnx/model.onnx --bundle minilm.bundle
DNNJIT_BUNDLE=minilm.bundle python examples/embed_sentences.py minilm
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from dnnjit.onnx import InferenceSession

SENTENCES = ["A cat sleeps on the sofa.", "Interest rates rose again.", "The kitten is napping on a couch."]


def embed(session, tokenizer, sentences):
    """The mean of each sentence's tokens, at unit length."""
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with onnx/model.onnx and tokenizer.json")
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="each is compared with the first")
    given = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(given.folder / "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest sentence, since any length will do
    vectors = embed(InferenceSession(given.folder / "onnx" / "model.onnx"), tokenizer, given.sentences)
    for sentence, similarity in zip(given.sentences, vectors @ vectors[0]):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
