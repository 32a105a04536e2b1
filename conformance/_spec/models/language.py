"""What decoder-only language models share. Layers and tensors have Hugging Face's names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance._core.contract import IGNORED, Array, Arrays, Layer, Setup, Shapes, TokenBatch
from conformance._spec.models import model_of
from conformance._spec.models.config_keys import Config, ConfigKeys
from conformance._spec.models.model import Model, uniform

HEAD = "lm_head"
NO_PADDING = -1
"""The padding index of an embedding whose every row gets its gradient."""

_SUCCESSORS = 2
_MOST_ELEMENTS = 2**28
"""Of the outputs that the graph check keeps, in float64."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LanguageModel(Model):
    config: Config
    """Its sizes, by their keys in a recipe's `[model]`."""
    layers_of: Callable[[Config], list[Layer]]
    inert_of: Callable[[Config], Mapping[str, slice]] = lambda _: {}
    hugging_face: ConfigKeys

    def configured(self, config: Config) -> "LanguageModel":
        own = {**self.config, **config}
        layers = self.layers_of(own)
        return replace(self, config=own, layers=lambda *_: layers, inert=self.inert_of(own))


def language_model(config: Config, **given: Any) -> LanguageModel:
    keys = ("data.sequence_length", "data.tokenizer", "optimizer.decay_norms_and_biases")
    return LanguageModel(
        config=config,
        layers=lambda *_: [],
        batch=TokenBatch,
        inputs_of=_inputs,
        loss="next_token_loss",
        draw_weights=_draw_weights,
        stable_state=_stable_state,
        graph_problem=_too_large,
        recipe_keys=(*keys, *(f"model.{key}" for key in config)),
        **given,
    ).configured({})


class Layers(list[Layer]):
    def add(
        self,
        name: str,
        kind: str,
        *inputs: str,
        own: Mapping[str, tuple[int, ...]] | None = None,
        **options: Any,
    ) -> str:
        shapes = {f"{name}.{part}": shape for part, shape in (own or {}).items()}
        self.append(Layer(name, kind, inputs, shapes, options=options))
        return name

    def attention(self, at: str, query: str, key: str, value: str) -> str:
        x = self.add(
            f"{at}.attention", "attention", query, key, value, "attention_mask", causal=True
        )
        return self.add(f"{at}.merge", "merge_heads", x)

    def with_head(self, x: str, config: Config) -> list[Layer]:
        """The first layer is the embedding."""
        name = f"{self[0].name if config['tied_head'] else HEAD}.weight"
        shapes: Shapes = {name: (config["vocabulary"], config["width"])}
        return [*self, Layer(HEAD, "linear", (x,), shapes, options={"flatten": False})]


def _inputs(batch: TokenBatch) -> Arrays:
    positions = np.indices(batch.input_ids.shape)[1]
    return {"input_ids": batch[0], "attention_mask": batch[1], "position_ids": positions}


def _draw_weights(shapes: Shapes, random: np.random.RandomState, _: object = None) -> Arrays:
    """Large enough that attention is far from uniform. Ones and zeros would hide a term."""

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        if len(shape) > 1:
            return uniform(random, math.sqrt(3 / min(shape[1], width)), shape)
        return uniform(random, 0.25, shape) + np.float32(name.endswith("weight"))

    width = next(iter(shapes.values()))[1]
    return {name: draw(name, shape) for name, shape in shapes.items()}


def draw_tokens(
    random: np.random.RandomState, size: int, length: int, vocabulary: int
) -> TokenBatch:
    """Each token is one of a few that follow from the one before, so there is something to learn.

    Rows take turns: padded at the end; with an ignored prompt; with padding between the prompt
    and its answer, where the mask changes the loss; and whole.
    """
    ids = random.randint(0, vocabulary, (size, length), np.int64)
    for t in range(1, length):
        ids[:, t] = (ids[:, t - 1] * 3 + ids[:, t] % _SUCCESSORS) % min(vocabulary, 61)
    mask, labels = np.ones_like(ids), ids.copy()
    for row in range(size if length >= 6 else 0):
        early, late = random.randint(2, length // 2, 2, np.int64) + np.array([0, length // 2])
        if row % 4 in (1, 2):
            labels[row, : early + 1] = IGNORED
        padding = slice(late, None) if row % 4 == 0 else slice(1 + early // 2, early + 1)
        if row % 2 == 0:
            ids[row, padding], mask[row, padding] = 0, 0
            labels[row, padding.start : (padding.stop or length) + 1] = IGNORED
    return TokenBatch(ids, mask, labels)


def _stable_state(setup: Setup, size: int, seed: int) -> tuple[Arrays, TokenBatch]:
    """It is differentiable everywhere, so any state will do."""
    random = np.random.RandomState([seed, 3])
    weights = _draw_weights(model_of(setup).shapes(0, 0), random)
    return weights, draw_tokens(random, size, setup.sequence_length, setup.classes)


def _too_large(setup: Setup, size: int) -> str:
    config, length = setup.config, setup.sequence_length
    block = 16 * config["width"] + 3 * config["inner_width"] + config["heads"] * length
    most = _MOST_ELEMENTS // (4 * setup.classes + config["blocks"] * block)
    limit = f"the graph check takes a batch of at most {most:,} tokens of this model"
    return limit if size * length > most else ""
