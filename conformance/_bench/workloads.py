"""The names of what can be timed."""

STEPS = ("train", "eval")
SUBGRAPHS = ("conv", "weight_update", "input_gradient", "norm_inference", "norm_gradients")
GROUPS = {"steps": STEPS, "subgraphs": SUBGRAPHS}
