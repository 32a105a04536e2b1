"""GPT-2: learned positions, LayerNorm, GELU with tanh, one projection for qkv, a tied head."""

from conformance._core.contract import Layer
from conformance._spec.conventions import OF_GELU
from conformance._spec.models.config_keys import OFF, Config, ConfigKeys
from conformance._spec.models.language import Layers, language_model


def _layers(config: Config) -> list[Layer]:
    layers, width, inner = Layers(), config["width"], config["inner_width"]

    def norm(name: str, x: str) -> str:
        own = {"weight": (width,), "bias": (width,)}
        return layers.add(name, "layer_norm", x, own=own, eps=config["norm_eps"])

    def dense(name: str, x: str, inputs: int, outputs: int) -> str:
        own = {"weight": (inputs, outputs), "bias": (outputs,)}
        return layers.add(name, "addmm", x, own=own, flatten=False)

    def embed(name: str, ids: str, rows: str) -> str:
        return layers.add(name, "embedding", ids, own={"weight": (config[rows], width)})

    tokens = embed("transformer.wte", "input_ids", "vocabulary")
    positions = embed("transformer.wpe", "position_ids", "positions")
    x = layers.add("transformer.add", "add", tokens, positions)
    for at in (f"transformer.h.{block}" for block in range(config["blocks"])):
        fused = dense(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x), width, 3 * width)
        heads = (
            layers.add(
                f"{at}.attn.{name}", "split_heads", fused, heads=config["heads"], parts=3, part=part
            )
            for part, name in enumerate(("query", "key", "value"))
        )
        y = dense(f"{at}.attn.c_proj", layers.attention(f"{at}.attn", *heads), width, width)
        x = layers.add(f"{at}.add_1", "add", y, x)
        y = dense(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x), width, inner)
        y = layers.add(f"{at}.mlp.act", "gelu", y, approximate="tanh")
        x = layers.add(f"{at}.add_2", "add", dense(f"{at}.mlp.c_proj", y, inner, width), x)
    return layers.with_head(norm("transformer.ln_f", x), config)


def _key_biases(config: Config) -> dict[str, slice]:
    """Each adds the same to all of a query's scores."""
    keys = slice(config["width"], 2 * config["width"])
    return {f"transformer.h.{x}.attn.c_attn.bias": keys for x in range(config["blocks"])}


_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate", "gelu_fast")
_SUMMARY = ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")
_KEYS = ConfigKeys(
    sizes={
        "vocabulary": ("vocab_size", 50257),
        "positions": ("n_positions", 1024),
        "width": ("n_embd", 768),
        "inner_width": ("n_inner", None),
        "blocks": ("n_layer", 12),
        "heads": ("n_head", 12),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    },
    derived=lambda sizes: {"inner_width": 4 * sizes["width"]},
    aliases={
        "n_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
    },
    fixed={
        "activation_function": _TANH_GELUS,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": OFF,
        "add_cross_attention": OFF,
    },
    dropouts=dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.1),
    harmless=(
        # These are validated, but not used.
        *("head_dim", "rope_parameters"),
        # Its embedding has no padding index. `n_ctx` once sized the causal mask.
        *("pad_token_id", "n_ctx", "reorder_and_upcast_attn"),
        *(f"summary_{x}" for x in _SUMMARY),
    ),
    architecture="GPT2LMHeadModel",
)

GPT2 = language_model(
    {
        "vocabulary": 263,
        "positions": 64,
        "width": 64,
        "inner_width": 256,
        "blocks": 2,
        "heads": 4,
        "norm_eps": 1e-5,
        "tied_head": True,
    },
    name="gpt2",
    title="GPT-2",
    layers_of=_layers,
    conventions=lambda _: OF_GELU,
    inert_of=_key_biases,
    # The published checkpoints are of the model without its head.
    other_names={r"^(wte|wpe|h|ln_f)\.": lambda x: f"transformer.{x[0]}"},
    unused=r".*\.attn\.(masked_)?bias",
    hugging_face=_KEYS,
)
