"""Small recipes that between them use every optimizer setting."""

from conformance._io.recipes import load_recipe

HEAD = """\
steps = {steps}
seed = 1
[init]
last_bn_scale = 0.1
[model]
classes = 10
[data]
batch_size = 4
image_size = 33
[optimizer]
"""
MLP_HEAD = HEAD.replace("[init]\nlast_bn_scale = 0.1\n[model]", '[model]\nname = "mlp"')
SGD = "learning_rate = 0.01; momentum = 0.9; weight_decay = 0.01"
ADAM = 'name = "adam"; learning_rate = 1e-4; weight_decay = 0.01'
ADAMW = 'name = "adamw"; learning_rate = 1e-4; weight_decay = 0.1'
UNUSUAL = "beta1 = 0.8; beta2 = 0.99; eps = 1e-6"
STEP = '[schedule]; name = "step"; period = 1; factor = 0.3'
COSINE = '[schedule]; name = "cosine"'

SETTINGS = {
    "nesterov": f"{SGD}; nesterov = true; clip_norm = 1; {COSINE}; warm_up_steps = 1",
    "damped": f"{SGD}; dampening = 0.1; clip_value = 0.01; {STEP}",
    "adam": f"{ADAM}; {UNUSUAL}; clip_value = 0.01; [schedule]; warm_up_steps = 2",
    "adamw": f"{ADAMW}; clip_norm = 1; {COSINE}; minimum = 1e-5",
}


def make_recipe(folder, settings, steps=3, head=HEAD):
    """`settings` are the lines from `[optimizer]` on, with semicolons between them."""
    path = folder / "mine.toml"
    path.write_text(head.format(steps=steps) + settings.replace("; ", "\n"))
    return load_recipe(str(path))
