"""Changes that move float32 rounding and nothing else. Every one must pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.detection import language_plants
from benchmarks.detection.compiled import other_rounding
from benchmarks.detection.kit import Kit
from benchmarks.detection.plants import Plant

NOISE_SEEDS = 13
RECIPES = ("smoke", "gpt2", "llama")


@dataclass(frozen=True)
class Control:
    plant: Plant | None = None
    environment: dict[str, str] = field(default_factory=dict)
    threads: int = 1
    frameworks: tuple[str, ...] = ("torch", "paddle", "oneflow")
    recipes: tuple[str, ...] = ("smoke",)


def _instruction_set(aten: str, onednn: str, mkl: str) -> dict[str, str]:
    return {
        "ATEN_CPU_CAPABILITY": aten,
        "ONEDNN_MAX_CPU_ISA": onednn,
        "MKL_ENABLE_INSTRUCTIONS": mkl,
    }


def _one_ulp(seed: int) -> Plant:
    """Each channel of some layers' outputs moves by an ulp, up, down or not at all."""

    def forward(kit: Kit, original: Any, x: Any) -> Any:
        y = original(x)
        ulps = np.random.RandomState(seed).randint(-1, 2, (1, y.shape[1], 1, 1))
        return y * kit.constant(y, 1 + ulps * 2.0**-23)

    def plant(kit: Kit) -> None:
        for name in ("conv1", "bn1", "layer1.0.conv2", "layer2.0.bn1", "layer3.0.conv3"):
            kit.forward(name, lambda original, _, x: forward(kit, original, x))

    return plant


def _channels_last(kit: Kit) -> None:
    kit.edit("", lambda model: model.to(memory_format=kit.fw.channels_last))


def _spelt_out(attention: str, norm: str, eps: float, centres: bool) -> Plant:
    """In place of the fused kernels."""

    def plant(kit: Kit) -> None:
        for block in range(2):
            language_plants.attention(attention.format(block))(kit)
            language_plants.norm(norm.format(block), eps, centres)(kit)

    return plant


PLAIN, FUSED = "plain", "untapped_rounding"
CONTROLS = {
    PLAIN: Control(recipes=RECIPES),
    "two_threads": Control(threads=2, frameworks=("torch", "paddle")),
    "avx2": Control(environment=_instruction_set("avx2", "AVX2", "AVX2"), recipes=RECIPES),
    "sse4": Control(
        environment=_instruction_set("default", "SSE41", "SSE4_2"), frameworks=("torch",)
    ),
    "onednn_off": Control(
        lambda kit: setattr(kit.fw.backends.mkldnn, "enabled", False), frameworks=("torch",)
    ),
    "channels_last": Control(_channels_last, frameworks=("torch",)),
    FUSED: Control(other_rounding, frameworks=("paddle", "oneflow")),
    "gpt2_spelt_out": Control(
        _spelt_out("transformer.h.{}.attn.attention", "transformer.h.{}.ln_1", 1e-5, True),
        recipes=("gpt2",),
    ),
    "llama_spelt_out": Control(
        _spelt_out(
            "model.layers.{}.self_attn.attention", "model.layers.{}.input_layernorm", 1e-6, False
        ),
        recipes=("llama",),
    ),
    "one_ulp_0": Control(_one_ulp(0)),
    **{f"one_ulp_{i}": Control(_one_ulp(i), frameworks=("torch",)) for i in range(1, NOISE_SEEDS)},
}
