"""Untrained models. Those of timm and transformers go by the name in PUBLISHED_MODEL."""

import os
from typing import Any

from batches import VOCABULARY

_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "ffn_dim", "d_ff"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads", "rotary_dim"), 4),
    **{"num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "vocab_size": VOCABULARY},
    **{"max_position_embeddings": 32, "pad_token_id": 0, "decoder_start_token_id": 1},
}


def inception_v3() -> Any:
    """torchvision's, without the auxiliary head that Paddle's lacks."""
    from torchvision.models import Inception3

    return Inception3(aux_logits=False, init_weights=False)


def from_timm() -> Any:
    import timm

    return timm.create_model(os.environ["PUBLISHED_MODEL"], num_classes=10, **_image_size())


def _image_size() -> dict[str, int]:
    return {"img_size": 64} if "test_vit" in os.environ["PUBLISHED_MODEL"] else {}


def from_transformers() -> Any:
    """With two blocks of width 32."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    usual = transformers.AutoConfig.for_model(name := os.environ["PUBLISHED_MODEL"])
    own = {k: x for k, x in _SIZES.items() if usual.attribute_map.get(k, k) in vars(usual)}
    own |= {"decoder_start_token_id": 1} if usual.is_encoder_decoder else {}
    own = {usual.attribute_map.get(k, k): x for k, x in own.items()}
    head = "MaskedLM" if name in MODEL_FOR_MASKED_LM_MAPPING_NAMES else "CausalLM"
    kind = getattr(transformers, f"AutoModelFor{'Seq2SeqLM' if usual.is_encoder_decoder else head}")
    return kind.from_config(transformers.AutoConfig.for_model(name, **own))
