"""The catalogue for transformers: each fault, and what a right diagnosis says."""

from functools import partial

import numpy as np

from benchmarks.detection import language_plants as plants
from benchmarks.detection.kit import with_gradient
from benchmarks.detection.language_plants import attention, function, loss, norm, options
from benchmarks.detection.plants import Fault

gpt2, llama = partial(Fault, recipe="gpt2"), partial(Fault, recipe="llama")
_G, _L = "transformer.h.1", "model.layers.1"
_GPT2_ATTENTION, _LLAMA_ATTENTION = f"{_G}.attn.attention", f"{_L}.self_attn.attention"
_ROTARY, _RMS = f"{_L}.self_attn.k_rotary", f"{_L}.input_layernorm"

# fmt: off
LANGUAGE_FAULTS = {
    "scores_not_scaled": gpt2(
        plants.query_scaled(_GPT2_ATTENTION, 4.0), "forward", _GPT2_ATTENTION, "not scaled"),
    "scale_from_width": llama(
        plants.query_scaled(_LLAMA_ATTENTION, 0.5), "forward", _LLAMA_ATTENTION, "sqrt(width)"),
    "scale_1.001": llama(
        plants.query_scaled(_LLAMA_ATTENTION, 1.001), "forward", _LLAMA_ATTENTION, "is 0.25025"),
    "not_causal": gpt2(
        options(_GPT2_ATTENTION, causal=False), "forward", _GPT2_ATTENTION, "not causal"),
    "padding_mask_ignored": llama(
        function(_LLAMA_ATTENTION, lambda _, run, q, k, v, mask: run(q, k, v, mask * 0 + 1)),
        "forward", _LLAMA_ATTENTION, "mask is ignored"),
    "causal_mask_shifted": gpt2(
        attention(_GPT2_ATTENTION, lambda n: np.tri(n, k=1)),
        "forward", _GPT2_ATTENTION, "sees the next one"),
    "causal_mask_on_the_wrong_side": llama(
        attention(_LLAMA_ATTENTION, lambda n: np.tri(n).T.copy()),
        "forward", _LLAMA_ATTENTION, "wrong side"),
    "softmax_axis": gpt2(
        attention(_GPT2_ATTENTION, axis=2), "forward", _GPT2_ATTENTION, "over the queries"),
    "grouped_heads_in_turn": llama(
        attention(_LLAMA_ATTENTION, in_turn=True), "forward", _LLAMA_ATTENTION, "in turn"),
    "key_gradient_1.001": llama(
        function(_LLAMA_ATTENTION, lambda _, run, q, k, *x: run(q, with_gradient(k, 1.001), *x)),
        "backward", _LLAMA_ATTENTION, "scaled by 1.001"),
    "exact_gelu": gpt2(
        options(f"{_G}.mlp.act", approximate="none"), "forward", f"{_G}.mlp.act", "GELU is exact"),
    "sigmoid_gelu": gpt2(
        function(f"{_G}.mlp.act", lambda kit, _, x: x * kit.functional.sigmoid(1.702 * x)),
        "forward", f"{_G}.mlp.act", "sigmoid(1.702 x)"),
    "gate_and_up_swapped": llama(
        function(f"{_L}.mlp.swiglu", lambda _, run, gate, up: run(up, gate)),
        "forward", f"{_L}.mlp.swiglu", "swapped"),
    "layer_norm_eps": gpt2(
        options("transformer.h.0.ln_1", eps=1e-6),
        "forward", "transformer.h.0.ln_1", "eps is"),
    "rms_norm_eps": llama(
        options("model.layers.0.input_layernorm", eps=1e-5),
        "forward", "model.layers.0.input_layernorm", "eps is"),
    "eps_outside_the_root": gpt2(
        norm("transformer.h.0.ln_1", 1e-5, centres=True, outside=True),
        "forward", "transformer.h.0.ln_1", "outside the root"),
    "rms_norm_centres": llama(norm(_RMS, 1e-6, centres=True), "forward", _RMS, "mean is taken off"),
    "one_plus_weight": llama(
        function(_RMS, lambda _, run, x, weight: run(x, 1 + weight)),
        "forward", _RMS, "1 + weight"),
    "rotary_base": llama(options(_ROTARY, base=5e5), "forward", _ROTARY, "base is 5"),
    "rotary_interleaved": llama(
        options(_ROTARY, interleaved=True), "forward", _ROTARY, "interleaved, not halves"),
    "rotary_in_bfloat16": llama(
        function(_ROTARY, plants.coarse_rotary), "forward", _ROTARY, "rounded to bfloat16"),
    "rotary_offset": llama(options(_ROTARY, offset=1), "forward", _ROTARY, "off by 1"),
    "positions_from_one": gpt2(
        function("transformer.wpe", lambda _, run, ids, weight: run(ids + 1, weight)),
        "forward", "transformer.wpe", "off by 1"),
    "padding_index": llama(
        function("model.embed_tokens", plants.padding_index),
        "backward", "model.embed_tokens.weight", "taken for padding"),
    "head_not_tied": gpt2(
        function("lm_head", lambda _, run, x, weight: run(x, with_gradient(weight, 0.0))),
        "backward", "transformer.wte.weight", "not tied"),
    "labels_not_shifted": gpt2(plants.labels_moved(-1), "forward", "loss", "not shifted"),
    "labels_shifted_twice": llama(plants.labels_moved(1), "forward", "loss", "shifted twice"),
    "mean_of_means": llama(loss(plants.mean_of_means), "forward", "loss", "mean of means"),
    "ignored_labels_counted": gpt2(
        loss(lambda _, run, x, labels, n: run(x, labels, n * 0 + x.shape[0] * x.shape[1])),
        "forward", "loss", "counts the ignored labels"),
    "decay_on_norms": llama(
        lambda kit: kit.setup(lambda _: {"no_decay": ()}),
        "update", "model.layers.0.input_layernorm.weight", "wrong group"),
    "clipping_dropped": gpt2(
        lambda kit: kit.setup(lambda _: {"clip_norm": None}),
        "update", "transformer.wte.weight", "clipping is dropped"),
    "schedule_late": llama(
        lambda kit: kit.setup(lambda x: {"schedule": x.schedule[:1] + x.schedule[:-1]}),
        "update", "model.embed_tokens.weight", "schedule is late", step=1),
    "compiled_norm_gradient_1.001": llama(
        plants.compiled_gradient(_RMS, 1.001), "backward", f"{_RMS}.weight", "scaled by 1.001",
        not_on=("torch",), compiled=True),
}
# fmt: on
