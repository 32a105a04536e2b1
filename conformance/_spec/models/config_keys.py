"""What each key of a Hugging Face ``config.json`` means for a built-in language model.

The tables cover every key that Transformers reads while it loads and trains the model, and a test
holds them to that. A key in none of them changes nothing there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]
Choices = Mapping[str, tuple[Any, ...]]
"""The values that each key may have, if it is there at all."""

UNSET: tuple[Any, ...] = (None, {}, [])
OFF = (False, None)

FIXED_FOR_ALL: Choices = {
    # Null gives a bidirectional mask too.
    "is_causal": (True,),
    "is_encoder_decoder": OFF,
    # Configs within the config.
    **dict.fromkeys(("per_layer_config", "text_config", "decoder", "generator"), UNSET),
    "kv_sharing_modes": UNSET,
    # Transformers', compressed-tensors' and MLX's.
    **dict.fromkeys(("quantization_config", "compression_config", "quantization"), UNSET),
    # These put other files in the place of the usual ones.
    **dict.fromkeys(("configuration_files", "transformers_weights"), UNSET),
    # Read before Transformers 5. With `torchscript`, a tied head is a copy that trains apart.
    "pruned_heads": UNSET,
    "torchscript": OFF,
    "loss_type": (None, "ForCausalLM", "ForCausalLMLoss"),
}

HARMLESS_FOR_ALL = (
    # Records of where the model came from, and how weights that are not loaded would be drawn.
    *("model_type", "architectures", "transformers_version", "name_or_path", "initializer_range"),
    # The target and the recipe choose the precision and the kernels.
    *("dtype", "torch_dtype", "attn_implementation", "experts_implementation", "fusion_config"),
    *("gradient_checkpointing", "chunk_size_feed_forward"),
    # What a call returns besides the logits.
    *("return_dict", "output_attentions", "output_cross_attentions", "output_hidden_states"),
    # Other heads.
    *("id2label", "label2id", "num_labels", "problem_type", "task_specific_params"),
    # Looked up for any model, and used only by those that take images.
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
    # Generation and its cache. Neither model's attention mask has a window.
    *("bos_token_id", "eos_token_id", "sep_token_id", "use_cache"),
    *("layer_types", "mtp_layer_types", "sliding_window", "attention_chunk_size"),
)


@dataclass(frozen=True, kw_only=True)
class ConfigKeys:
    sizes: Mapping[str, tuple[str, Any]]
    """For each key of a recipe's `[model]`: its name in the file, and Transformers' default."""
    derived: Callable[[Config], Config]
    """From the other sizes, those that the file leaves null."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A size's second name in the file, by its first. The second wins."""
    fixed: Choices
    """Settings of which the built-in model has one. An export gets each one's first spelling."""
    dropouts: Mapping[str, float]
    """The rates, with their defaults. The built-in models have no dropout."""
    harmless: tuple[str, ...]
    """Keys that change neither the loss nor a gradient, beyond rounding."""
    architecture: str
    """The class with the language-modelling head."""
