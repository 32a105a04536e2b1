"""Logs in the manner of well-known trainers, each with the steps that it should be read as.

`$T` stands for the next training loss, and `$O` for any other loss.
"""

import re
from dataclasses import dataclass

_SLOT = re.compile(r"\$[TO]")


@dataclass(frozen=True)
class Log:
    template: str
    steps: list[int] | None
    name: str = ""
    """For --loss, where the log has only parts."""

    @property
    def slots(self):
        return _SLOT.findall(self.template)

    @property
    def losses(self):
        return [round(3.1416 - 0.1273 * i, 4) for i in range(self.slots.count("$T"))]

    def text(self, slot=None, word=""):
        """With `word` in place of one loss."""
        own = iter(self.losses)
        cells = [next(own) if x == "$T" else 7.0501 - i / 100 for i, x in enumerate(self.slots)]
        texts = (word if i == slot else f"{x:.4f}" for i, x in enumerate(cells))
        return _SLOT.sub(lambda _: next(texts), self.template)


def each(template, *values):
    """The template for each value, which stands at `@`."""
    return "".join(template.replace("@", str(value)) for value in values)


def epochs(template, *values):
    return "".join(template.replace("&", str(value)) for value in values)


_BAR = " 50%|#####     | @/40 [00:05<00:05,  2.00it/s]"
_HF = "{'loss': $T, 'grad_norm': 1.5, 'learning_rate': 2e-05, 'epoch': 0.25}\n"
_HF_EVAL = "{'eval_loss': $O, 'eval_runtime': 1.5, 'epoch': 1.0}\n"
_HF_END = "{'train_runtime': 20.5, 'train_loss': $O, 'epoch': 1.0}\n"
_KERAS = "Epoch &/3\n25/25 ━━━━ 1s 40ms/step - accuracy: 0.51 - loss: $T"
_MEGATRON = (
    " [2024-03-01 10:00:00] iteration        @/       9 | consumed samples: 64 | elapsed time per "
    "iteration (ms): 812.5 | learning rate: 1.5E-05 | lm loss: $T | z_loss: $O | loss scale: 8.0 | "
    "grad norm: 1.250 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
_SKIPPED = re.sub(r"(lm loss|z_loss|grad norm): \S+ \| ", "", _MEGATRON)
_YOLO = "      &/3      2.06G     $T     $O         26        640: 100%|###| 6/6 [00:01<00:00]\n"

LOGS = {
    "hugging face": Log(
        each(_BAR + _HF, 10, 20, 30, 40)
        + _HF_EVAL
        + _HF_END
        + "***** train metrics *****\n  epoch      =   1.0\n  train_loss = $O\n",
        [10, 20, 30, 40],
    ),
    "hugging face, bars cleared": Log(
        each(f"\r{_BAR}\r      \r{_HF}", 10, 20, 30) + _HF_END + each(f"\r{_BAR}\n", 40), None
    ),
    "hugging face, buffered": Log(each(_BAR, 40) + _HF * 3 + _HF_END, None),
    "hugging face, trainer_state.json": Log(
        '{"best_metric": null, "log_history": ['
        + each('{"epoch": 0.5, "loss": $T, "step": @},\n', 10, 20, 30)
        + '{"eval_loss": $O, "step": 30}, {"step": 30, "train_loss": $O}], "last_loss": $O}\n',
        [10, 20, 30],
    ),
    "keras, then evaluate": Log(
        epochs(_KERAS + " - val_loss: $O\n", 1, 2, 3) + "7/7 ━━━━ 0s 9ms/step - loss: $O\n",
        [25, 50, 75],
    ),
    "keras, evaluate on the training set": Log(
        epochs(_KERAS + "\n", 1, 2, 3) + "25/25 ━━━━ 0s 9ms/step - accuracy: 0.6 - loss: $O\n",
        [25, 50, 75],
    ),
    "keras, with callbacks and predict": Log(
        "80/80 [====] - 1s 9ms/step - loss: $O\n"
        + epochs(
            "Epoch &/9\n\r 1/25 [>...] - ETA: 3s - loss: $T\n"
            "Epoch &: val_loss improved from inf to 0.5, saving model to best.h5\n"
            "\r25/25 [====] - 1s 9ms/step - loss: $T - val_loss: $O\n",
            1,
            2,
        )
        + "Restoring model weights from the end of the best epoch: 1.\nEpoch 2: early stopping\n"
        "80/80 [====] - 1s 9ms/step - loss: $O\n3/3 [====] - 0s 9ms/step\nTest loss: $O\n",
        [1, 25, 26, 50],
    ),
    "keras, one epoch": Log("25/25 - 1s - loss: $T - 1s/epoch\n7/7 - 0s - loss: $O\n", [25]),
    "lightning": Log(
        epochs(
            "\rEpoch &:  50%|#  | 1/2 [00:01<00:01, 9.5it/s, v_num=0, train_loss_step=$T]"
            "\rEpoch &: 100%|###| 2/2 [00:02<00:00, 9.5it/s, v_num=0, train_loss_step=$T, "
            "val_loss=$O, train_loss_epoch=$O]",
            0,
            1,
        )
        + "\n│  test_loss  │  $O  │\n",
        [1, 2, 3, 4],
    ),
    "lightning, metrics.csv": Log(
        "epoch,step,train_loss_epoch,train_loss_step,val_loss\n"
        "0,4,,$T,\n0,9,,$T,\n0,9,,,$O\n0,9,$O,,\n1,14,,$T,\n1,19,,$T,\n1,19,,,$O\n1,19,$O,,\n",
        [4, 9, 14, 19],
    ),
    "tqdm, then a last word": Log(
        each("\r 50%|#  | @/3 [00:01<00:01, 9.5it/s, loss=$T]", 1, 2, 3) + "\nloss: $O\n", [1, 2, 3]
    ),
    "tqdm, unset at first": Log(
        "\rLoss: N/A:   0%|  | 0/2 [00:00<?]"
        + each("\rLoss: $T:  50%|# | @/2 [00:01]", 1, 2)
        + "\n",
        [1, 2],
    ),
    "a title above a heading with a unit": Log(
        "Loss, lr=0.1\nstep,loss,time: s\n" + each("@,$T,0.5\n", 5, 6, 7), [5, 6, 7]
    ),
    "a loss by another name": Log(each("step @ train cost $T\n", 1, 2), [1, 2], "cost"),
    "tqdm, and each epoch's mean": Log(
        epochs(each("\r 50%|# | @/3 [00:01, loss=$O]", 1, 2, 3) + "\nEpoch & loss: $T\n", 1, 2),
        [1, 2],
    ),
    "nanogpt": Log(
        "step 0: train loss $O, val loss $O\n"
        + each("iter @: loss $T, time 30.50ms, mfu -100.00%\n", 0, 10)
        + "step 20: train loss $O, val loss $O\nsaving checkpoint to out\n"
        + each("iter @: loss $T, time 30.50ms, mfu 3.50%\n", 20, 30),
        [0, 10, 20, 30],
    ),
    "nanogpt, an estimate at every step": Log(
        each("step @: train loss $O, val loss $O\niter @: loss $T, time 3.5ms\n", 0, 1, 2)
        + "step 3: train loss $O, val loss $O\n",
        [0, 1, 2],
    ),
    "a bare step": Log(
        each("@ | loss $T | lr 1.0e-03 | 12.50ms\n", 0, 4, 8)
        + "step 12: train loss $O, val loss $O\n12 | loss $T | lr 1.0e-03 | 12.50ms\n",
        [0, 4, 8, 12],
    ),
    "a rank before each line": Log("0: loss $T\n" * 3, None),
    "an estimate in other words": Log(
        each("step @ loss $T lr 0.1\n", 1, 2)
        + "step 2 estimate over 200 batches: loss $O\n"
        + each("step @ loss $T lr 0.1\n", 3),
        [1, 2, 3],
    ),
    "no steps, and summaries": Log(
        epochs("loss: $T\nloss: $T\nloss: $T\nepoch & loss: $O\n", 1, 2) + "Done, loss: $O\n", None
    ),
    "settings, and what is not measured yet": Log(
        "Namespace(loss=None, aux_loss=None, max_loss=inf)\n*** Train loss ***\n"
        + each("step @ loss $T val_loss N/A best_loss inf\nstep @ lr 0.1\n", 1, 2, 3)
        + "step 4 lr 0.1\n",
        [1, 2, 3],
    ),
    "fairseq": Log(
        epochs(
            each(
                "2024-03-01 10:00:00 | INFO | train_inner | epoch 00&:      @ / 10 loss=$T, "
                "nll_loss=$O, ppl=9.5, num_updates=&@, lr=0.001, loss_scale=8\n",
                3,
                6,
            )
            + "2024-03-01 10:00:00 | INFO | valid | epoch 00& | valid on 'valid' subset | loss $O "
            "| nll_loss $O | num_updates &9 | best_loss 6.5\n"
            "2024-03-01 10:00:00 | INFO | train | epoch 00& | loss $O | num_updates &9\n",
            1,
            2,
        ),
        [13, 16, 23, 26],
    ),
    "megatron": Log(
        each(_SKIPPED, 1)
        + each(_MEGATRON, 2, 3)
        + each(_SKIPPED, 4)
        + each(_MEGATRON, 5)
        + " validation loss at iteration 5 | lm loss value: $O | lm loss PPL: 9.5E+02 |\n"
        "saving checkpoint at iteration       6 to out\n",
        [2, 3, 5],
    ),
    "timm": Log(
        epochs(
            each("Train: & [   @/8 ( 50%)]  Loss: $T ($O)  Time: 0.5s,  64.0/s  LR: 1e-02\n", 0, 7)
            + each("Test: [   @/2]  Time: 0.5 (0.5)  Loss:  $O ($O)  Acc@1: 9.5 (9.5)\n", 0),
            0,
            1,
        ),
        [0, 7, 8, 15],
    ),
    "mmengine": Log(
        "    loss=dict(loss_weight=1.0, type='CrossEntropyLoss'), loss_aux=None,\n"
        + epochs(
            "03/01 10:00:00 - mmengine - INFO - Epoch(train)  [&][ 8/12]  lr: 1.0000e-02  "
            "eta: 0:01:00  time: 0.5  memory: 900  loss: $T  loss_cls: $O  loss_bbox: $O\n"
            "03/01 10:00:00 - mmengine - INFO - Saving checkpoint at & epochs\n"
            "03/01 10:00:00 - mmengine - INFO - Epoch(val) [&][4/4]  accuracy/top1: 41.5\n",
            1,
            2,
        ),
        [8, 20],
    ),
    "mmengine, by iteration": Log(
        each("mmengine - INFO - Iter(train) [ @/90]  loss: $T  decode.loss_ce: $O\n", 10, 20)
        + "mmengine - INFO - Iter(val) [ 5/5]  eta: 0:00:00  loss: $O\n",
        [10, 20],
    ),
    "detectron2": Log(
        each(
            "[03/01 10:00:00 d2.utils.events]:  eta: 0:10:00  iter: @  total_loss: $T  "
            "loss_cls: $O  loss_box_reg: $O  time: 0.5  lr: 0.001  max_mem: 900M\n",
            19,
            39,
        ),
        [19, 39],
    ),
    "detectron2, metrics.json": Log(
        each('{"iteration": @, "loss_cls": $O, "lr": 0.1, "total_loss": $T}\n', 19, 39)
        + '{"bbox/AP": 31.5, "iteration": 40}\n',
        [19, 39],
    ),
    "yolo": Log(
        "Starting training for 3 epochs...\n"
        + epochs(
            "\n      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size\n"
            + _YOLO.replace("$T", "$O").replace("\n", "\r")
            + _YOLO
            + "      Class     Images  Instances  mAP50: 100%|###| 1/1 [00:00<00:00]\n"
            "        all          8          8  0.879\n",
            1,
            2,
            3,
        )
        + "3 epochs completed in 0.003 hours.\n",
        [1, 2, 3],
        "box_loss",
    ),
    "yolo, results.csv": Log(
        "epoch,train/box_loss,train/cls_loss,val/box_loss\n" + each("@,$T,$O,$O\n", 1, 2),
        [1, 2],
        "box_loss",
    ),
    "paddleclas": Log(
        epochs(
            each(
                "[2024/03/01 10:00:00] ppcls INFO: [Train][Epoch &/2][Iter: @/8]lr: 0.1, "
                "top1: 0.5, CELoss: $O, loss: $T, batch_cost: 0.5s, ips: 9.5 samples/s\n",
                0,
                5,
            )
            + "[2024/03/01 10:00:00] ppcls INFO: [Train][Epoch &/2][Avg]CELoss: $O, loss: $O\n"
            "[2024/03/01 10:00:00] ppcls INFO: [Eval][Epoch &][Iter: 0/2]CELoss: $O, loss: $O\n"
            "[2024/03/01 10:00:00] ppcls INFO: [Eval][Epoch &][best metric: 0.5]\n",
            1,
            2,
        ),
        [0, 5, 8, 13],
    ),
    "paddlenlp": Log(
        each("[    INFO] - loss: $T, learning_rate: 1e-05, global_step: @, epoch: 0.5\n", 10, 20)
        + "[    INFO] - eval_loss: $O, eval_runtime: 1.5, epoch: 1.0\n"
        "[    INFO] - train_runtime: 9.5, train_loss: $O, epoch: 1.0\n",
        [10, 20],
    ),
    "paddleocr": Log(
        each("ppocr INFO: epoch: [1/9], global_step: @, CTCLoss: $O, loss: $T, acc: 0.5\n", 5, 10),
        [5, 10],
    ),
    "paddle.Model.fit": Log(
        epochs(
            "Epoch &/2\n"
            + each("step @/4 - loss: $T - acc: 0.5 - 9ms/step\n", 2, 4)
            + "Eval begin...\n"
            + each("step @/4 - loss: $O - acc: 0.5 - 9ms/step\n", 2, 4)
            + "Eval samples: 256\n",
            1,
            2,
        )
        + "{'loss': [$O], 'acc': 0.5}\n",
        [2, 4, 6, 8],
    ),
    "torchvision": Log(
        epochs(
            each("Epoch: [&]  [@/6]  eta: 0:00:09  lr: 0.1  loss: $T ($O)  loss_mask: $O\n", 0, 5)
            + "Epoch: [&] Total time: 0:00:09\nTest:  [0/2]  eta: 0:00:01  loss: $O ($O)\n",
            0,
            1,
        ),
        [0, 5, 6, 11],
    ),
    "dcgan": Log(
        epochs(each("[&/2][@/4]\tLoss_D: $T\tLoss_G: $O\n", 0, 2), 0, 1), [0, 2, 4, 6], "loss_d"
    ),
    "swin": Log(
        epochs(each("INFO Train: [&/9][@/4]\tloss $T ($O)\tgrad_norm inf (nan)\n", 0, 2), 0, 1),
        [0, 2, 4, 6],
    ),
    "litgpt": Log(
        each("Epoch 1 | iter @ | loss train: $T, val: n/a | iter time: 30.5 ms\n", 1, 2)
        + each("Epoch 1 | iter @ | loss train: $T, val: $O | iter time: 30.5 ms\n", 3, 4, 5),
        [1, 2, 3, 4, 5],
    ),
    "libai": Log(each("iteration: @/90  total_loss: $T  lm_loss: $O\n", 19, 39), [19, 39]),
    "json lines with summaries": Log(
        '{"kind": "start"}\n'
        + epochs(
            '{"step": &1, "loss": $T, "val_loss": null}\n{"step": &2, "loss": $T, "val_loss": $O}\n'
            '{"step": &3, "loss": $T, "val_loss": null}\n{"step": &3, "loss": $O, "hours": 0.5}\n',
            1,
            2,
        ),
        [11, 12, 13, 21, 22, 23],
    ),
    "weights and biases": Log(
        '"Step","run: a - loss","run: a - loss__MIN"\n' + each('"@","$T","1.5"\n', 5, 6), [5, 6]
    ),
    "resumed for longer": Log(
        each("step @/4 loss $T\n", 2, 4) + each("step @/8 loss $T\n", 6, 8), [2, 4, 6, 8]
    ),
}
