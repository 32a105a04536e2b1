"""Llama: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

from conformance._core.contract import Layer
from conformance._spec.models.config_keys import OFF, Config, ConfigKeys
from conformance._spec.models.language import NO_PADDING, Layers, language_model


def _layers(config: Config) -> list[Layer]:
    layers, width, inner = Layers(), config["width"], config["inner_width"]
    size = config["head_size"] or width // config["heads"]

    def norm(name: str, x: str) -> str:
        return layers.add(name, "rms_norm", x, own={"weight": (width,)}, eps=config["norm_eps"])

    def linear(name: str, x: str, inputs: int, outputs: int) -> str:
        return layers.add(name, "linear", x, own={"weight": (outputs, inputs)}, flatten=False)

    def heads(at: str, name: str, x: str) -> str:
        count = config["heads" if name == "query" else "key_value_heads"]
        y = linear(f"{at}.{name[0]}_proj", x, width, count * size)
        y = layers.add(f"{at}.{name}", "split_heads", y, heads=count)
        if name == "value":
            return y
        return layers.add(f"{at}.{name[0]}_rotary", "rotary", y, base=config["rotary_base"])

    own = {"weight": (config["vocabulary"], width)}
    padding = config["padding_index"]
    options = {} if padding == NO_PADDING else {"padding_index": padding}
    x = layers.add("model.embed_tokens", "embedding", "input_ids", own=own, **options)
    for at in (f"model.layers.{block}" for block in range(config["blocks"])):
        y, attention = norm(f"{at}.input_layernorm", x), f"{at}.self_attn"
        y = layers.attention(
            attention, *[heads(attention, k, y) for k in ("query", "key", "value")]
        )
        y = linear(f"{attention}.o_proj", y, config["heads"] * size, width)
        x = layers.add(f"{at}.add_1", "add", y, x)
        y = norm(f"{at}.post_attention_layernorm", x)
        halves = [linear(f"{at}.mlp.{name}_proj", y, width, inner) for name in ("gate", "up")]
        y = linear(
            f"{at}.mlp.down_proj", layers.add(f"{at}.mlp.swiglu", "swiglu", *halves), inner, width
        )
        x = layers.add(f"{at}.add_2", "add", y, x)
    return layers.with_head(norm("model.norm", x), config)


_KEYS = ConfigKeys(
    sizes={
        "vocabulary": ("vocab_size", 32000),
        "positions": ("max_position_embeddings", 2048),
        "width": ("hidden_size", 4096),
        "inner_width": ("intermediate_size", 11008),
        "blocks": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "key_value_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "rotary_base": ("rope_theta", 10000.0),
        "tied_head": ("tie_word_embeddings", False),
        "padding_index": ("pad_token_id", None),
    },
    derived=lambda sizes: {"key_value_heads": sizes["heads"]},
    fixed={"hidden_act": ("silu", "swish"), "attention_bias": OFF, "mlp_bias": OFF},
    dropouts={"attention_dropout": 0.0},
    # It once cut each product into slices.
    harmless=("pretraining_tp",),
    architecture="LlamaForCausalLM",
)

LLAMA = language_model(
    {
        "vocabulary": 263,
        "positions": 2048,
        "width": 64,
        "inner_width": 176,
        "blocks": 2,
        "heads": 4,
        "key_value_heads": 2,
        "head_size": 0,
        "norm_eps": 1e-6,
        "rotary_base": 10000.0,
        "tied_head": False,
        "padding_index": NO_PADDING,
    },
    name="llama",
    title="Llama",
    layers_of=_layers,
    other_names={r"^(embed_tokens|layers|norm)\.": lambda x: f"model.{x[0]}"},
    unused=r".*\.inv_freq",
    hugging_face=_KEYS,
)
