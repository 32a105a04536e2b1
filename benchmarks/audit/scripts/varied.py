"""Right training scripts of many kinds. Its arguments are one's name, then bfloat16 or a seed."""

import copy
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

NAME, ASKED = sys.argv[1], set(sys.argv[2:])
DEVICE = os.environ.get("AUDITED_DEVICE", "cpu")
torch.manual_seed(next((int(x) for x in ASKED if x.isdigit()), 0))
autocast = torch.autocast(DEVICE, torch.bfloat16, "bfloat16" in ASKED)


def normal(*shape: int) -> Any:
    return torch.randn(shape).to(DEVICE)


def labels(count: int, *shape: int) -> Any:
    return torch.randint(count, shape).to(DEVICE)


def mlp(*middle: Any) -> Any:
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4)).to(DEVICE)


def error(model: Any) -> Any:
    return functional.mse_loss(model(normal(12, 8)).float(), normal(12, 4))


def train(model: Any, loss_of: Callable[[], Any], kind: Any = torch.optim.Adam, **own: Any) -> None:
    optimizer = kind(model.to(DEVICE).parameters(), lr=0.01, **own)
    for _ in range(3):
        optimizer.zero_grad()
        with autocast:
            loss = loss_of()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())


def recurrent() -> None:
    # PyTorch gives a bfloat16 LSTM to oneDNN even on a processor for which that has no kernel.
    if "bfloat16" in sys.argv and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        torch.backends.mkldnn.enabled = False
    layers = nn.ModuleList([nn.LSTM(8, 4, 2, bidirectional=True), nn.GRU(8, 8), nn.RNN(8, 8)])

    def loss() -> Any:
        x = layers[0](normal(9, 3, 8))[0].float()
        x = layers[1](nn.utils.rnn.pack_padded_sequence(x, [9, 6, 2]))[0]
        return layers[2](nn.utils.rnn.pad_packed_sequence(x)[0].float())[0].square().mean()

    train(layers, loss)


def transformer() -> None:
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    causal = model.generate_square_subsequent_mask(7, DEVICE)
    padding = (torch.arange(9) >= torch.tensor([[9], [4]])).to(DEVICE)
    own = {"tgt_mask": causal, "src_key_padding_mask": padding}
    train(model, lambda: (model(normal(2, 9, 16), normal(2, 7, 16), **own) * normal(16)).mean())


def sparse() -> None:
    table = nn.Embedding(40, 8, sparse=True)
    train(table, lambda: table(labels(40, 5, 6)).sin().mean(), torch.optim.SparseAdam)


def bags() -> None:
    model = nn.Sequential(nn.EmbeddingBag(40, 8, mode="max", max_norm=2), mlp())
    train(model, lambda: model(labels(40, 5, 6)).square().mean(), torch.optim.Adagrad)


def spectral() -> None:
    gains = nn.ParameterList([torch.randn(9, dtype=torch.cfloat)])
    train(gains, lambda: torch.fft.irfft(torch.fft.rfft(normal(4, 16)) * gains[0]).abs().mean())


def segmentation() -> None:
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.PReLU()),
        *(nn.MaxPool2d(2), nn.Dropout2d(), nn.ConvTranspose2d(8, 8, 2, 2), nn.Mish()),
        *(nn.InstanceNorm2d(8, affine=True), nn.Upsample(scale_factor=1.5, mode="bicubic")),
        *(nn.PixelShuffle(2), nn.AdaptiveAvgPool2d(10), nn.Hardswish(inplace=True)),
    )
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    train(model, lambda: loss(model(normal(2, 3, 8, 8)), labels(2, 2, 10, 10)), torch.optim.RMSprop)


def warping() -> None:
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.AvgPool1d(2))

    def loss() -> Any:
        grid = functional.affine_grid(model(normal(4, 2, 8)).float(), [4, 1, 5, 5], False)
        image = functional.grid_sample(normal(4, 1, 6, 6), grid, align_corners=False)
        return functional.smooth_l1_loss(image, normal(4, 1, 5, 5))

    train(model, loss, torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01)


def indexing() -> None:
    model = mlp()

    def loss() -> Any:
        x = model(normal(12, 8)).float()
        y = torch.zeros_like(x).index_add(0, labels(12, 12), x)
        y[:, 1:3] += x[labels(12, 12), :2].cumsum(0)
        y[y > 0.5] = 0
        y[0].mul_(2)
        best = y.topk(2).values.sum() + x.sort(0).values[3:].std() + x.median()
        return best + torch.einsum("ij,kj->ik", x, y).logsumexp(1).max() + torch.cdist(x, y).mean()

    train(model, loss)


def linear_algebra() -> None:
    model = mlp()

    def loss() -> Any:
        x = model(normal(12, 8)).float()
        with torch.autocast(DEVICE, enabled=False):
            gram = x.T @ x + torch.eye(4, device=DEVICE)
            solved = torch.linalg.solve(gram, normal(4)).norm() + gram.logdet()
            return solved + torch.linalg.cholesky(gram).sum() + torch.linalg.qr(x).R.abs().sum()

    train(model, loss)


def eigenvalues() -> None:
    model = mlp()

    def loss() -> Any:
        x = model(normal(12, 8)).float()
        values, vectors = torch.linalg.eigh((x.T @ x).float())
        left, singular, right = torch.linalg.svd(x, full_matrices=False)
        return (values * vectors**2).sum() + singular.sum() + (left @ right)[0].sum()

    train(model, loss)


def variational() -> None:
    model, kinds = mlp(), torch.distributions

    def loss() -> Any:
        mean, spread = model(normal(12, 8)).float().chunk(2, 1)
        posterior = kinds.Normal(mean, functional.softplus(spread))
        choice = kinds.Categorical(logits=posterior.rsample())
        reward = choice.log_prob(choice.sample()) + functional.gumbel_softmax(mean, hard=True)[:, 0]
        return kinds.kl_divergence(posterior, kinds.Normal(0, 1)).mean() - reward.mean()

    train(model, loss)


def parametrised() -> None:
    own = nn.utils.parametrizations
    model = mlp(own.weight_norm(nn.Linear(16, 16)), own.spectral_norm(nn.Linear(16, 16)))
    train(model, lambda: error(model), torch.optim.AdamW, amsgrad=True)


def speech() -> None:
    model = mlp(nn.RMSNorm(16), nn.AlphaDropout(0.1), nn.RReLU())

    def loss() -> Any:
        frames = model(normal(10, 2, 8)).log_softmax(-1)
        return functional.ctc_loss(frames, 1 + labels(3, 2, 4), [10, 9], [4, 2])

    train(model, loss)


def custom_operator() -> None:
    def cubed(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().cpu().numpy() ** 3).to(x.device)

    cube, model = torch.library.custom_op("varied::cube", cubed, mutates_args=()), mlp()
    cube.register_autograd(
        lambda context, dy: 3 * context.saved_tensors[0] ** 2 * dy,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    train(model, lambda: cube(model(normal(12, 8)).float()).mean())


def adversarial() -> None:
    maker, critic = nn.Linear(4, 8).to(DEVICE), mlp(nn.LeakyReLU())
    optimizers = [torch.optim.Adam(x.parameters(), betas=(0.0, 0.9)) for x in (critic, maker)]
    for step in range(4):
        optimizers[step % 2].zero_grad()
        with autocast:
            fake = maker(normal(6, 4))
            [slope] = torch.autograd.grad(critic(fake).sum(), fake, create_graph=True)
            loss = critic(fake).mean() * (-1) ** step + (slope.norm(dim=1) - 1).square().mean()
        loss.backward()
        optimizers[step % 2].step()


def per_example() -> None:
    model = mlp()

    def one(weights: Any, x: Any) -> Any:
        return torch.func.functional_call(model, weights, x).square().sum()

    def loss() -> Any:
        each = torch.vmap(torch.func.grad(one), (None, 0))
        slopes = each(dict(model.named_parameters()), normal(5, 8))
        return error(model) + slopes["0.weight"].square().mean()

    train(model, loss)


def by_hand() -> None:
    model = mlp()
    for _ in range(4):
        with autocast:
            loss = error(model)
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
                weight.grad = None


def quasi_newton() -> None:
    model, x, y = mlp(), normal(12, 8), normal(12, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure() -> Any:
        optimizer.zero_grad()
        (loss := functional.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def whole_loop() -> None:
    """With a loader's processes, accumulation, a schedule, a moving average and validation."""
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    average = torch.optim.swa_utils.AveragedModel(copy.deepcopy(model))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    rows = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
    for i, (x, y) in enumerate(torch.utils.data.DataLoader(rows, 8, True, num_workers=1), 1):
        with autocast:
            loss = functional.cross_entropy(model.train()(x.to(DEVICE)), y.to(DEVICE)) / 2
        loss.backward()
        if i % 2 == 0:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            schedule.step()
            average.update_parameters(model)
            with torch.inference_mode():
                print(loss.item().hex(), model.eval()(normal(4, 8)).argmax(1).tolist())


def graph_breaks() -> None:
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())

    def loss(x: Any) -> Any:
        y = model(x)
        return y.square().mean() if y.sum().item() > 0 else y.abs().mean()

    compiled, sizes = torch.compile(loss, backend="aot_eager"), iter((5, 7, 9))
    train(model, lambda: compiled(normal(next(sizes), 8)))


def compiled_attention() -> None:
    """Its 16-bit masks are large enough for a number between the rate and its rounding."""
    model = nn.Linear(16, 16)

    def attend(x: Any) -> Any:
        heads = model(x).view(8, 256, 2, 8).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads)
        return functional.dropout(mixed.transpose(1, 2).reshape(8, 256, 16), 0.1)

    run, loss = torch.compile(attend), torch.compile(lambda y: y.float().exp().mean())
    train(model, lambda: loss(run(normal(8, 256, 16))))


def compiled_update() -> None:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(optimizer.step, backend="aot_eager")
    for _ in range(3):
        optimizer.zero_grad()
        error(model).backward()
        step()


def short_weights() -> None:
    model = mlp(nn.LayerNorm(16)).bfloat16()
    train(model, lambda: error(lambda x: model(x.bfloat16())), torch.optim.AdamW)


def double() -> None:
    model = mlp(nn.LayerNorm(16), nn.SiLU()).double()
    train(model, lambda: model(normal(12, 8).double()).logsumexp(1).mean())


def orthogonalised() -> None:
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ELU(), nn.Linear(16, 4, bias=False))
    train(model, lambda: error(model), torch.optim.Muon)


globals()[NAME]()
