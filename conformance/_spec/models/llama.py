"""Llama: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

from conformance._core.contract import Layer
from conformance._spec.models.language import Config, Layers, language_model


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
    x = layers.add("model.embed_tokens", "embedding", "input_ids", own=own)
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
    },
    name="llama",
    title="Llama",
    layers_of=_layers,
    other_names={r"^(embed_tokens|layers|norm)\.": lambda x: f"model.{x[0]}"},
    unused=r".*\.inv_freq",
    hugging_face={
        "vocabulary": "vocab_size",
        "positions": "max_position_embeddings",
        "width": "hidden_size",
        "inner_width": "intermediate_size",
        "blocks": "num_hidden_layers",
        "heads": "num_attention_heads",
        "key_value_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "norm_eps": "rms_norm_eps",
        "rotary_base": "rope_theta",
        "tied_head": "tie_word_embeddings",
    },
    unsaid=lambda config: {"key_value_heads": config["heads"]},
    fixed={
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_type": "default",
    },
    exported={"architectures": ["LlamaForCausalLM"]},
)
