"""Convolutional, graph and physics-informed networks, and an optimiser."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Program, training


def resnet(dtype: torch.dtype) -> Program:
    """timm's ResNet-50, on 32 images."""
    import timm

    model = timm.create_model("resnet50").to(dtype)
    images, labels = torch.randn(32, 3, 224, 224).to(dtype), torch.randint(1000, (32,))
    return training(model, lambda: [functional.cross_entropy(model(images), labels)])


def _convolutions(given: int, made: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(8, made), nn.SiLU()),
        *(nn.Conv2d(made, made, 3, padding=1), nn.GroupNorm(8, made), nn.SiLU()),
    )


class _UNet(nn.Module):
    def __init__(self, given: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        own, self.is_last = widths[0], len(widths) == 1
        self.down = _convolutions(given, own)
        if not self.is_last:
            grow = nn.ConvTranspose2d(widths[1], own, 2, 2)
            self.inner = nn.Sequential(nn.AvgPool2d(2), _UNet(own, widths[1:]), grow)
            self.up = _convolutions(2 * own, own)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x if self.is_last else self.up(torch.cat((x, self.inner(x)), 1))


def unet(dtype: torch.dtype) -> Program:
    """It predicts the noise in 16 images of 128×128."""
    model = nn.Sequential(_UNet(3, (64, 128, 256, 512)), nn.Conv2d(64, 3, 1)).to(dtype)
    images, noise = torch.randn(2, 16, 3, 128, 128).to(dtype)
    return training(model, lambda: [functional.mse_loss(model(images + noise), noise)])


def physics_informed(dtype: torch.dtype) -> Program:
    """Burgers' equation at 65,536 points. The loss holds the network's second derivatives."""
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise((2, *[512] * 5, 1))]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight, nn.init.calculate_gain("tanh"))
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.Tanh())))[:-1].to(dtype)
    points = (2 * torch.rand(65536, 2) - 1).to(dtype).requires_grad_()

    def slopes(y: Tensor) -> Tensor:
        return torch.autograd.grad(y.sum(), points, create_graph=True)[0].T

    def losses() -> list[Tensor]:
        u = model(points)[:, 0]
        in_time, in_space = slopes(u)
        return [(in_time + u * in_space - 0.01 * slopes(in_space)[1]).square().mean()]

    return training(model, losses)


def graph_network(dtype: torch.dtype) -> Program:
    """Three GraphSAGE layers, at the size of the ogbn-arxiv graph."""
    nodes, edges, classes = 169343, 1166243, 40
    widths = itertools.pairwise((128, 256, 256, classes))
    layers = nn.ModuleList(nn.Linear(2 * given, made) for given, made in widths).to(dtype)
    features, labels = torch.randn(nodes, 128).to(dtype), torch.randint(classes, (nodes,))
    source, target = torch.randint(nodes, (2, edges))
    degrees = torch.bincount(target, minlength=nodes).clamp(min=1)[:, None]

    def losses() -> list[Tensor]:
        x = features
        for layer in layers:
            neighbours = torch.zeros_like(x).index_add(0, target, x.index_select(0, source))
            x = layer(torch.cat((x, neighbours / degrees), 1))
            x = x if layer is layers[-1] else functional.gelu(x)
        return [functional.cross_entropy(x, labels)]

    return training(layers, losses)


def muon(dtype: torch.dtype) -> Program:
    """Muon's update of one layer of width 2048: five Newton-Schulz steps on each gradient."""
    shapes = [(2048, 2048)] * 4 + [(2048, 8192)] * 2
    gradients = [torch.randn(shape).to(dtype) for shape in shapes]
    a, b, c = 3.4445, -4.7750, 2.0315

    def orthogonalised(x: Tensor) -> Tensor:
        x = x / x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x

    return lambda: [orthogonalised(x) for x in gradients]


def forces(dtype: torch.dtype, atoms: int = 128) -> Program:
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
        layers.append([x.to(dtype) for x in (product, radial, o3.Linear(made, made))])
    places = 5 * torch.rand(atoms, 3).to(dtype)
    species = torch.randn(atoms, kinds[0].dim).to(dtype)
    distances = (places[:, None] - places).double().norm(dim=-1)
    source, target = ((distances > 0) & (distances < cutoff)).nonzero().T

    def run() -> list[Tensor]:
        positions, x = places.clone().requires_grad_(), species
        edges = positions[source] - positions[target]
        angular = o3.spherical_harmonics(harmonics, edges, normalize=True)
        lengths = soft_one_hot_linspace(edges.norm(dim=1), 0, cutoff, basis, "gaussian", True)
        for product, radial, linear in layers:
            messages = product(x[source], angular, radial(lengths))
            x = linear(messages.new_zeros(atoms, messages.shape[1]).index_add(0, target, messages))
        return [-torch.autograd.grad(x.sum(), positions)[0]]

    return run
