"""Trainings that save and resume by their library's own options: ``resumable.py KIND WORD...``.

`KIND` is `trainer` or `paddle`. `resume` goes on from the checkpoint, `spoil=MODULE` makes that
module's output 0.1% too large, and `lose=PART` leaves a part of the checkpoint out.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

GIVEN = dict(word.partition("=")[::2] for word in sys.argv[1:])


def spoil(module: Any) -> None:
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 1.001


def with_trainer() -> None:
    import torch
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    config.attention_dropout = 0.1 if "dropout" in GIVEN else 0.0
    model = transformers.LlamaForCausalLM(config)
    if "spoil" in GIVEN:
        spoil(model.get_submodule(GIVEN["spoil"]))
    texts = torch.randint(50, (64, 12))
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        max_steps=8,
        save_steps=2,
        save_only_model=GIVEN.get("lose") == "optimizer",
        ignore_data_skip=GIVEN.get("lose") == "data",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": x, "labels": x} for x in texts]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint="resume" in GIVEN)


def with_paddle() -> None:
    import paddle

    paddle.seed(0)
    model = paddle.vision.models.LeNet()
    if "spoil" in GIVEN:
        spoil(dict(model.named_sublayers())[GIVEN["spoil"]])
    schedule = paddle.optimizer.lr.ExponentialDecay(1e-3, 0.9)
    clipping = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clipping)
    first = 0
    if "resume" in GIVEN:
        model.set_state_dict(paddle.load("model.pdparams"))
        first = int(Path("step").read_text())
        if GIVEN.get("lose") != "optimizer":
            optimizer.set_state_dict(paddle.load("model.pdopt"))
    for step in range(first, 8):
        random = np.random.default_rng(step)
        images = paddle.to_tensor(random.standard_normal((4, 1, 28, 28), np.float32))
        labels = paddle.to_tensor(random.integers(10, size=4))
        paddle.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        if step % 4 == 3:
            paddle.save(model.state_dict(), "model.pdparams")
            paddle.save(optimizer.state_dict(), "model.pdopt")
            Path("step").write_text(str(step + 1))


with_trainer() if "trainer" in GIVEN else with_paddle()
