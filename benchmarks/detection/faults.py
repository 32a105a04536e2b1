"""The catalogue: each fault, and what a right diagnosis says. The judge never sees it."""

from benchmarks.detection import compiled, plants
from benchmarks.detection.kit import with_gradient
from benchmarks.detection.language_faults import LANGUAGE_FAULTS
from benchmarks.detection.plants import Fault, batch_norm, layer, rounded, setting

# fmt: off
FAULTS = {
    "bn_eps": Fault(
        setting("layer3.2.bn2", eps=1e-3), "forward", "layer3.2.bn2", "eps is 1e-3"),
    "bn_eps_outside_root": Fault(
        batch_norm("layer4.1.bn2", "eps_outside"), "forward", "layer4.1.bn2", "outside the square"),
    "bn_unbiased_normalisation": Fault(
        batch_norm("layer2.1.bn1", "unbiased"), "forward", "layer2.1.bn1", "unbiased variance"),
    "bn_momentum": Fault(
        setting("layer1.1.bn3", momentum=0.01),
        "buffers", "layer1.1.bn3.running_mean", "momentum is 0.01"),
    "bn_biased_running_variance": Fault(
        batch_norm("layer3.0.bn3", "biased_buffer"),
        "buffers", "layer3.0.bn3.running_var", "variance is biased", not_on=("paddle",)),
    "buffers_not_written_back": Fault(
        setting("layer2.0.downsample.1", momentum=0.0),
        "buffers", "layer2.0.downsample.1.running_mean", "not updated"),
    "bn_backward_constant_statistics": Fault(
        batch_norm("layer2.3.bn2", "constant_statistics"),
        "backward", "layer2.3.bn2", "as constants"),
    "eval_batch_statistics": Fault(
        batch_norm("layer1.2.bn1", "eval_batch"),
        "eval", "layer1.2.bn1", "batch statistics", step=3),
    "eval_eps": Fault(
        batch_norm("layer3.5.bn3", "eval_eps"), "eval", "layer3.5.bn3", "eps is 1e-3", step=3),
    "reflect_padding": Fault(
        layer("layer1.1.conv2", plants.reflect_padding), "forward", "layer1.1.conv2", "reflect"),
    "same_padding": Fault(
        layer("layer2.0.conv2", plants.same_padding), "forward", "layer2.0.conv2", "asymmetric"),
    "stride_placement": Fault(
        plants.stride_on_first_convolution, "forward", "layer2.0.conv1", "stride is 2"),
    "flipped_kernel": Fault(
        layer("layer3.3.conv2", lambda kit, _, c, x: kit.conv(x, kit.fw.flip(c.weight, [2, 3]))),
        "forward", "layer3.3.conv2", "kernel is flipped"),
    "flipped_kernel_in_backward": Fault(
        layer("layer2.2.conv2", plants.flipped_in_backward),
        "backward", "layer2.2.conv2", "kernel is flipped"),
    "tf32_inputs": Fault(
        layer("layer2.1.conv3", lambda k, _, c, x: k.conv(rounded(x, 13), rounded(c.weight, 13))),
        "forward", "layer2.1.conv3", "inputs rounded to TF32"),
    "bfloat16_output": Fault(
        layer("layer4.0.conv1", lambda kit, run, _, x: rounded(run(x), 16)),
        "forward", "layer4.0.conv1", "output rounded to bfloat16"),
    "loop_tail": Fault(
        layer("layer1.0.conv3", plants.last_column(0.99)), "forward", "layer1.0.conv3", None),
    "nan_in_a_kernel": Fault(
        layer("layer3.4.conv1", plants.last_column(float("nan"))),
        "forward", "layer3.4.conv1", "first to produce NaN"),
    "bgr_images": Fault(
        layer("conv1", lambda kit, run, _, x: run(kit.fw.flip(x, [1]))), "forward", "conv1", "BGR"),
    "block_input_scaled": Fault(
        layer("layer2.2", lambda kit, run, _, x: run(x * 1.002)),
        "forward", "layer2.2.conv1", "scaled by 1.002"),
    "leaky_relu": Fault(
        layer("relu", lambda kit, run, _, x: kit.functional.leaky_relu(x, 0.01)),
        "forward", "relu", "slope 0.01"),
    "average_for_max_pool": Fault(
        layer("maxpool", lambda kit, run, _, x: kit.functional.avg_pool2d(x, 3, 2, 1)),
        "forward", "maxpool", "average"),
    "linear_without_bias": Fault(
        layer("fc", lambda kit, run, fc, x: run(x) - fc.bias),
        "forward", "fc", "fc.bias is left out"),
    "weight_gradient_1.001": Fault(
        plants.weight_gradient("layer3.1.conv2", 1.001),
        "backward", "layer3.1.conv2.weight", "scaled by 1.001"),
    "input_gradient_1.01": Fault(
        layer("layer2.1.conv1", lambda kit, run, _, x: run(with_gradient(x, 1.01))),
        "backward", "layer2.1.conv1", "scaled by 1.01"),
    "classic_gradient_1.01": Fault(
        plants.weight_gradient("layer1.1.conv2", 1.01),
        "backward", "layer1.1.conv2.weight", "scaled by 1.01", recipe="classic"),
    "only_in_the_untapped_graph": Fault(
        compiled.gradient("layer3.1.conv2", "weight", 1.01, same_rounding=True),
        "backward", "layer3.1.conv2.weight", "scaled by 1.01; it shows only in the untapped graph",
        not_on=("torch",), compiled=True),
    "compiled_weight_gradient_1.001": Fault(
        compiled.gradient("layer2.2.conv2", "weight", 1.001),
        "backward", "layer2.2.conv2.weight", "gradient scaled by 1.001", compiled=True),
    # The first tensor that shows it is in the block before, and the shortcut's gradient dilutes it.
    "compiled_input_gradient_1.001": Fault(
        compiled.gradient("layer3.2.conv1", "input", 1.001), "backward", "layer3.1.bn3.bias",
        "the input gradient of layer3.2.conv1 is scaled by 1.001", compiled=True),
    "gradients_not_cleared": Fault(
        lambda kit: kit.keep_gradients(), "backward", "fc.weight", "not cleared", step=1,
        not_on=("oneflow_static", "paddle_program")),
    "loss_sum": Fault(
        lambda kit: kit.loss(lambda mean, logits, labels: mean(logits, labels, reduction="sum")),
        "forward", "loss", "sum over the batch"),
    "label_smoothing": Fault(plants.label_smoothing, "forward", "loss", "smoothing of 0.1"),
    "decay_dropped": Fault(
        lambda kit: kit.optimizer(decay=0), "update", "conv1.weight", "decay is dropped"),
    "decay_twice": Fault(
        lambda kit: kit.optimizer(decay=2), "update", "conv1.weight", "applied twice"),
    "decay_decoupled": Fault(plants.decoupled_decay, "update", "conv1.weight", "decoupled"),
    "nesterov": Fault(
        lambda kit: kit.optimizer(nesterov=True), "update", "conv1.weight", "Nesterov"),
    "learning_rate_1_percent": Fault(
        lambda kit: kit.optimizer(lr=1.01), "update", "conv1.weight", "learning rate is 0.0101"),
    "momentum_0.99": Fault(
        lambda kit: kit.optimizer(momentum=1.1),
        "update", "conv1.weight", "momentum is 0.99", step=1),
    "from_step_five": Fault(
        plants.from_step_five, "update", "fc.weight", "scaled by 0.999", step=5,
        recipe="standard"),
    **LANGUAGE_FAULTS,
}
# fmt: on
