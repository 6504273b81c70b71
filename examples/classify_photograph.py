"""Classify a photograph with a pretrained ResNet-50, every layer of which runs in dnnjit.

Needs torch, transformers and scikit-image. The first run downloads the model (100 MB) from Hugging Face.
"""

import argparse

import skimage
import torch
from transformers import ResNetForImageClassification

import dnnjit


def prepared(photograph):
    """As ImageNet models expect: the central square, 224 pixels wide, with each colour normalised."""
    pixels = torch.from_numpy(skimage.img_as_float32(photograph)).permute(2, 0, 1)[None, :3]
    side = min(pixels.shape[2:]) * 7 // 8
    top, left = ((size - side) // 2 for size in pixels.shape[2:])
    square = torch.nn.functional.interpolate(
        pixels[..., top : top + side, left : left + side], (224, 224), mode="bicubic", antialias=True
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return ((square - mean) / deviation).contiguous()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photograph", nargs="?", help="a colour image (default: scikit-image's cat)")
parser.add_argument("--record", metavar="DIR", help="save the model's graphs there, for `dnnjit warm`")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
image = prepared(skimage.io.imread(arguments.photograph) if arguments.photograph else skimage.data.chelsea()).to(device)
model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval().to(device)
compiled = torch.compile(
    model, backend="dnnjit", fullgraph=True, options={"fallback": False, "record": arguments.record}
)

torch.backends.cudnn.allow_tf32 = False  # so that eager code computes in float32 too
with torch.no_grad():
    logits, eager = compiled(image).logits[0], model(image).logits[0]

for probability, label in zip(*logits.softmax(0).topk(3)):
    print(f"{probability:6.1%}  {model.config.id2label[int(label)]}")
print(f"largest difference from eager: {(logits - eager).abs().max():.1e}")
print(f"kernels compiled: {dnnjit.cache_info().compiles}")
