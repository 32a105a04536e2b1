"""Trains an unmodified published model: LIBRARY/NAME, then any of bfloat16, compiled, trainer,
lightning, quantized and a seed."""

import os
import sys
from tempfile import mkdtemp
from typing import Any

import torch

(library, _, name), ASKED = sys.argv[1].partition("/"), set(sys.argv[2:])
DEVICE = os.environ.get("AUDITED_DEVICE", "cpu")
SMALL = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4}
SMALL |= {"d_kv": 8, "d_ff": 64, "ffn_dim": 64, "word_embed_proj_dim": 32, "embedding_size": 16}
SMALL |= {"decoder_layers": 2, "num_decoder_layers": 2, "decoder_attention_heads": 4}
SMALL |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_start_token_id": 0}


def language_model() -> Any:
    import transformers

    usual = transformers.AutoConfig.for_model(name)
    own = {k: x for k, x in SMALL.items() if hasattr(usual, k) or k == "decoder_start_token_id"}
    own = {k: x for k, x in own.items() if not isinstance(getattr(type(usual), k, 0), property)}
    config = transformers.AutoConfig.for_model(name, use_cache=False, **own)
    head = (
        "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if "bert" in name else "CausalLM"
    )
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def make_model() -> Any:
    if library == "transformers":
        return language_model()
    if library == "timm":
        import timm

        return timm.create_model(name, num_classes=10, **{"img_size": 32} if "vit" in name else {})
    import torchvision

    if "rcnn" in name:
        few = {"rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 4}
        sizes = {"min_size": 77, "max_size": 96, "weights_backbone": None}
        return torchvision.models.get_model(name, num_classes=10, **few, **sizes)
    if "quantized" in ASKED:
        model = torchvision.models.get_model(f"quantized_{name}", num_classes=10).train()
        model.fuse_model(is_qat=True)
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(model)
    return torchvision.models.get_model(name, num_classes=10)


def make_batch() -> dict[str, Any]:
    if library != "transformers":
        size = 32 if "vit" in name else 64
        return {"images": torch.randn(4, 3, size, size), "labels": torch.randint(10, (4,))}
    tokens, seen = (
        torch.randint(3, 99, (4, 16)),
        torch.arange(16) < torch.tensor([[16], [16], [12], [7]]),
    )
    return {"input_ids": tokens, "attention_mask": seen.long(), "labels": tokens.where(seen, -100)}


def loss_of(run: Any, batch: dict[str, Any]) -> Any:
    if library == "transformers":
        return run(**batch).loss
    if "rcnn" in name:
        box, mask = torch.tensor([[9.0, 11, 50, 41]]), torch.rand(1, 64, 64) < 0.5
        target = {"boxes": box, "labels": batch["labels"][:1], "masks": mask.byte()}
        targets = [{k: x.to(DEVICE) for k, x in target.items()}]
        return sum(run([batch["images"][0].sigmoid()], targets).values())
    return torch.nn.functional.cross_entropy(run(batch["images"]), batch["labels"])


def with_trainer() -> None:
    from transformers import Trainer, TrainingArguments

    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    own = {"bf16": "bfloat16" in ASKED, "use_cpu": DEVICE == "cpu", "logging_steps": 1}
    arguments = TrainingArguments(
        mkdtemp(), save_strategy="no", disable_tqdm=True, **settings, **own
    )
    Trainer(model, arguments, train_dataset=rows).train()


def with_lightning() -> None:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Any], _: int) -> Any:
            return loss_of(self.model, batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    precision = "bf16-mixed" if "bfloat16" in ASKED else "32-true"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    settings = {"max_steps": 4, "gradient_clip_val": 1.0, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator=DEVICE, precision=precision, **quiet, **settings)
    trainer.fit(Task(), torch.utils.data.DataLoader(rows, 4))


def by_hand() -> None:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-3)
    run = torch.compile(model) if "compiled" in ASKED else model
    for step in range(3):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, "bfloat16" in ASKED):
            loss = loss_of(run, {k: x.to(DEVICE) for k, x in make_batch().items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(step, loss.item().hex())


torch.manual_seed(next((int(x) for x in ASKED if x.isdigit()), 0))
model = make_model().train()
if ASKED & {"trainer", "lightning"}:
    batches = [make_batch() for _ in range(8)]
    rows = [{k: x[i] for k, x in batch.items()} for batch in batches for i in range(4)]
    with_trainer() if "trainer" in ASKED else with_lightning()
else:
    by_hand()
