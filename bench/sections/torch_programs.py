"""Unmodified PyTorch programs. Each is built in float32, or in float64 to give the reference."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Program = Callable[[], Tensor]  # returns what is compared with FP64

SEQUENCES, TOKENS = 8, 1024
WIDTH, HEADS, LAYERS, WORDS = 768, 12, 12, 50257  # GPT-2 small's
_INITIAL_DEVIATION = 0.02


class _Layer(nn.Module):
    """One of GPT-2's, without the dropout that would differ in float64."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x)), approximate="tanh"))


class _Gpt2(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.first = _Layer()
        self.layers = nn.Sequential(self.first, *(_Layer() for _ in range(layers - 1)))
        self.norm = nn.LayerNorm(WIDTH)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=_INITIAL_DEVIATION)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.layers(self.words(tokens) + self.places.weight)
        return functional.linear(self.norm(x), self.words.weight)


def _gpt2(layers: int, dtype: torch.dtype, device: str) -> Any:
    with torch.device(device):
        return _Gpt2(layers).to(dtype)


def _pieces(batch: Tensor, dtype: torch.dtype) -> Iterable[Tensor]:
    """Attention in float64 is not fused, so the reference takes one sequence at a time."""
    return batch.split(1) if dtype is torch.float64 else [batch]


def training_step(dtype: torch.dtype, device: str) -> Program:
    """Returns the first layer's gradient, which has come through all the others."""
    model = _gpt2(LAYERS, dtype, device)
    batch = torch.randint(WORDS, (SEQUENCES, TOKENS + 1), device=device)
    # At a rate of zero it does all its work, and every step has the same gradients.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        for tokens in _pieces(batch, dtype):
            logits = model(tokens[:, :-1]).flatten(0, 1)
            loss = functional.cross_entropy(logits, tokens[:, 1:].flatten())
            del logits
            (loss * len(tokens) / SEQUENCES).backward()
        optimizer.step()
        return model.first.up.weight.grad

    return step


def compiled_layers(dtype: torch.dtype, device: str) -> Program:
    """Two of GPT-2's layers, forward and backward."""
    layers = _gpt2(2, dtype, device).layers
    batch = torch.randn(SEQUENCES, TOKENS, WIDTH, device=device).to(dtype)

    def loss(x: Tensor) -> Tensor:
        return layers(x).square().sum()

    run = loss if dtype is torch.float64 else torch.compile(loss, fullgraph=True)

    def step() -> Tensor:
        layers.zero_grad()
        for x in _pieces(batch, dtype):
            run(x).backward()
        return layers[0].up.weight.grad

    return step


def gaussian_process(dtype: torch.dtype, device: str, n: int = 16384) -> Program:
    """The posterior mean at 1024 points, by preconditioned conjugate gradients."""
    import gpytorch

    x, wanted = torch.rand(n + 1024, 8, device=device).to(dtype).split(n)
    y = (3 * x).sin().sum(1) + 0.1 * torch.randn(n, device=device).to(dtype)

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, points: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))

    model = Model().to(device, dtype)

    def predict() -> Tensor:
        model.train().eval()  # which forgets the last solve
        settings = gpytorch.settings
        with torch.no_grad(), settings.skip_posterior_variances(), settings.eval_cg_tolerance(1e-4):
            return model(wanted).mean

    return predict


def forces(dtype: torch.dtype, device: str, atoms: int = 128) -> Program:
    """The gradient of an equivariant network's energy, in hundreds of small operators."""
    from e3nn import o3
    from e3nn.math import soft_one_hot_linspace
    from e3nn.nn import FullyConnectedNet

    cutoff, basis = 1.5, 8
    harmonics = o3.Irreps.spherical_harmonics(2)
    hidden = o3.Irreps("16x0e + 8x1o + 4x2e")
    kinds = [o3.Irreps("16x0e"), hidden, hidden, o3.Irreps("1x0e")]
    layers = []
    for given, made in itertools.pairwise(kinds):
        product = o3.FullyConnectedTensorProduct(given, harmonics, made, shared_weights=False)
        radial = FullyConnectedNet([basis, 64, product.weight_numel], functional.silu)
        layers.append([x.to(device, dtype) for x in (product, radial, o3.Linear(made, made))])
    places = 5 * torch.rand(atoms, 3, device=device).to(dtype)
    species = torch.randn(atoms, kinds[0].dim, device=device).to(dtype)
    distances = (places[:, None] - places).double().norm(dim=-1)
    source, target = ((distances > 0) & (distances < cutoff)).nonzero().T

    def run() -> Tensor:
        positions, x = places.clone().requires_grad_(), species
        edges = positions[source] - positions[target]
        angular = o3.spherical_harmonics(harmonics, edges, normalize=True)
        lengths = soft_one_hot_linspace(edges.norm(dim=1), 0, cutoff, basis, "gaussian", True)
        for product, radial, linear in layers:
            messages = product(x[source], angular, radial(lengths))
            x = linear(messages.new_zeros(atoms, messages.shape[1]).index_add(0, target, messages))
        return -torch.autograd.grad(x.sum(), positions)[0]

    return run
