"""Published models: torchvision's against Paddle's, and others against themselves."""

from typing import Any

from benchmarks.ports.catalogue import MODELS
from benchmarks.ports.trial import diagnose

ARCHITECTURES = {
    "alexnet": 224,
    "densenet121": 40,
    "googlenet": 224,
    "inception_v3": 112,
    "mobilenet_v2": 40,
    "mobilenet_v3_small": 40,
    "mobilenet_v3_large": 40,
    "resnet18": 40,
    "resnet50": 40,
    "resnext50_32x4d": 40,
    "wide_resnet50_2": 40,
    "shufflenet_v2_x0_5": 40,
    "squeezenet1_0": 40,
    "squeezenet1_1": 40,
    "vgg11": 40,
}
"""One or two of each design that both zoos have, with an image size that it takes."""
_ZOOS = {"torch": "torchvision.models", "paddle": "paddle.vision.models"}
_TIMM = """
    test_byobnet test_convnext test_efficientnet test_efficientnet_gn test_mambaout test_nfnet
    test_resnet test_vit test_vit3 lcnet_035 mobilenetv4_conv_small_050 regnety_002 ghostnet_050
    efficientvit_b0 edgenext_xx_small mobilevit_xxs
"""
_TRANSFORMERS = """
    llama mistral qwen2 qwen3 gemma2 phi3 olmo2 gpt2 gpt_neox gptj opt bloom falcon
    bert roberta distilbert albert electra t5 bart
"""
SELF_CHECKED = [
    *(f"timm/{name}" for name in _TIMM.split()),
    *(f"transformers/{name}" for name in _TRANSFORMERS.split()),
]


def across_zoos(name: str, port: str) -> dict[str, Any]:
    [trusted] = _ZOOS.keys() - {port}
    functions = {"model": f"{_ZOOS[port]}:{name}", "against_model": f"{_ZOOS[trusted]}:{name}"}
    size = ARCHITECTURES[name]
    sizes = [f"--image-size={size}", *["--batch-size=2"] * (size > 64)]
    own = f"{MODELS}/published.py:inception_v3"
    functions = {k: x.replace("torchvision.models:inception_v3", own) for k, x in functions.items()}
    return diagnose(f"{port}_dynamic", functions, *sizes, against=f"{trusted}_dynamic")


def against_itself(name: str) -> dict[str, Any]:
    library, _, own = name.partition("/")
    functions = dict.fromkeys(("model", "against_model"), f"{MODELS}/published.py:from_{library}")
    functions |= {"inputs": f"{MODELS}/batches.py:text"} if library == "transformers" else {}
    return diagnose("torch_dynamic", functions, "--image-size=64", PUBLISHED_MODEL=own)
