"""Six steps with a checkpoint after each, of which only the last is kept, and TensorBoard's log.

trainers.py transformers|lightning
"""

import sys

import torch

torch.manual_seed(0)
tokens = torch.randint(50, (12, 8))

if sys.argv[1] == "transformers":
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    arguments = TrainingArguments(
        "out",
        max_steps=6,
        per_device_train_batch_size=2,
        save_steps=1,
        save_total_limit=1,
        logging_steps=1,
        report_to="tensorboard",
        use_cpu=True,
    )
    rows = [{"input_ids": x, "labels": x} for x in tokens]
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
else:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            loss = self.layer(batch / 50).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    checkpoint = ModelCheckpoint(
        "out", "{step}", every_n_train_steps=1, save_last=True, enable_version_counter=False
    )
    logger = TensorBoardLogger("out", version=0)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=6, callbacks=[checkpoint], logger=logger, log_every_n_steps=1
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(tokens, batch_size=2))
