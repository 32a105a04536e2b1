"""The ports, and the slips that can be planted in them."""

from pathlib import Path
from typing import NamedTuple

MODELS = Path(__file__).parent / "models"


class Port(NamedTuple):
    """Each is FILE:FUNCTION in `MODELS`, without the file's suffix."""

    model: str
    against_model: str
    inputs: str = ""
    loss: str = ""
    against_loss: str = ""
    optimizer: str = ""
    against_optimizer: str = ""

    @property
    def framework(self) -> str:
        return self.model.partition("_")[0]

    @property
    def functions(self) -> dict[str, str]:
        return {k: f"{MODELS}/{x.replace(':', '.py:')}" for k, x in self._asdict().items() if x}


def _optimizers(name: str, module: str = "paddle_others") -> dict[str, str]:
    return {"optimizer": f"{module}:{name}", "against_optimizer": f"originals:{name}"}


def _losses(name: str) -> tuple[str, str]:
    return f"paddle_others:{name}", f"originals:{name}"


_TAGGING = "batches:tagged", *_losses("tagging_loss")
PORTS = {
    "llama": Port("paddle_llama:Llama", "originals:llama", "batches:text", **_optimizers("adamw")),
    "bert": Port(
        "paddle_bert:Bert", "originals:bert", "batches:sentence_pairs", "paddle_bert:masked_loss"
    ),
    "gpt2": Port("paddle_bert:GPT2", "originals:gpt2", "batches:text"),
    "vit": Port("paddle_others:ViT", "originals:vit"),
    "oneflow_vit": Port("oneflow_vit:ViT", "originals:vit", **_optimizers("sgd", "oneflow_vit")),
    "encoder": Port(
        "paddle_others:Encoder", "originals:Encoder", *_TAGGING, **_optimizers("adamw")
    ),
    "tagger": Port("paddle_others:Tagger", "originals:Tagger", *_TAGGING, **_optimizers("sgd")),
    "unet": Port(
        "paddle_others:UNet", "originals:UNet", "batches:segmented", *_losses("dice_loss")
    ),
}


class Slip(NamedTuple):
    port: str
    where: str
    """A pattern for the place."""
    cause: str
    """Part of a cause that explains it."""


_SCHEDULE, _ATTENTION = "the learning-rate schedule", "between .*0.input_layernorm and .*o_proj"
SLIPS = {
    "scale": Slip("llama", _ATTENTION, "1 / sqrt(width)"),
    "interleaved": Slip("llama", _ATTENTION, "rotary pairs are interleaved"),
    "tiled_heads": Slip("llama", _ATTENTION, "take their keys in turn"),
    "padding_ignored": Slip("llama", _ATTENTION, "the mask is ignored"),
    "sees_next": Slip("llama", _ATTENTION, "sees the next one"),
    "kv_swapped": Slip("llama", ".*0.self_attn.qkv_proj", "q_proj, v_proj, k_proj"),
    "rotary_base": Slip("llama", "model.rotary_emb.inv_freq", "its base is 500000"),
    "norm_eps": Slip("llama", ".*1.post_attention_layernorm", "variance_epsilon is 1e-5"),
    "gelu_gate": Slip("llama", "between .*0.post_att.* and .*down_proj", "GELU, not SiLU"),
    "no_shortcut": Slip("llama", "between .*0.self_attn.o_proj and .*", "the sum lacks"),
    "no_shift": Slip("llama", "the loss", "shifts the labels by 0"),
    "default_eps": Slip("bert", "norm", "its eps is 1e-5"),
    "dropout_rate": Slip("bert", "dropout", "a rate of 0.2; its pair"),
    "positions_from_1": Slip("bert", "positions", "off by"),
    "no_types": Slip("bert", "between .* and norm", "lacks the output of types"),
    "tanh_gelu": Slip("bert", "between head.transform and head.norm", "tanh"),
    "summed_loss": Slip("bert", "the loss", "it is a sum"),
    "mean_counts_ignored": Slip("bert", "the loss", "counts the ignored labels"),
    "untied": Slip("gpt2", "head.weight", "not tied"),
    "relu_for_gelu": Slip("vit", "between .*0.linear1 and .*", "ReLU"),
    "head_count": Slip("vit", "between .*0.* and .*0.self_attn.out_proj", "it has 8 heads"),
    "mean_for_token": Slip("vit", "between encoder.norm and head", "a mean"),
    "lengths_ignored": Slip("tagger", "lstm", "length"),
    "lstm_dropout": Slip("tagger", "lstm", "a rate of 0.3; its pair"),
    "padding_as_tag": Slip("tagger", "the loss", "ignored labels"),
    "mean_of_means": Slip("tagger", "the loss", "a mean of means"),
    "align_corners": Slip("unet", "between bottom.2 and merge.0", "align_corners"),
    "momentum_unconverted": Slip("unet", "top.1.running_mean", "its momentum is 0.9"),
    "late_schedule": Slip("encoder", _SCHEDULE, "one step late"),
    "scheduler_forgotten": Slip("encoder", _SCHEDULE, "stands still"),
    "decay_everywhere": Slip("encoder", ".*bias.*", "the wrong group"),
    "default_decay": Slip("encoder", "words.weight", "weight decay is 0.1 times"),
    "default_beta2": Slip("encoder", "words.weight", "its beta2 is 0.999"),
    "no_clipping": Slip("encoder", "words.weight", "clipping"),
    "clips_each": Slip("encoder", "words.weight", "clipping"),
    "step_size": Slip("tagger", _SCHEDULE, "at step 30"),
    "nesterov": Slip("tagger", "words.weight", "nesterov"),
    "weight_left_out": Slip("tagger", "lstm.bias_hh_l1_reverse", "not updated"),
}
