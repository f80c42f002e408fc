"""Linear algebra, Gaussian processes and a search."""

from typing import Any

import torch
from torch import Tensor, nn

from . import Program, training


def _samples(n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Points in eight dimensions, and a smooth function of them with noise."""
    x = torch.rand(n, 8)
    return x.to(dtype), ((3 * x).sin().sum(1) + 0.1 * torch.randn(n)).to(dtype)


def exact_gaussian_process(dtype: torch.dtype) -> Program:
    """A step on the marginal likelihood of 8,000 points, through a Cholesky factor."""
    x, y = _samples(8000, dtype)
    logs = nn.ParameterList([torch.zeros(8), torch.zeros(()), torch.full((), -2.0)]).to(dtype)

    def losses() -> list[Tensor]:
        lengths, variance, noise = (log.exp() for log in logs)
        z = x / lengths
        squares = z.square().sum(1)
        kernel = variance * (z @ z.T - 0.5 * (squares[:, None] + squares)).exp()
        factor = torch.linalg.cholesky(kernel + torch.diag(noise.expand(len(x))))
        fit = y @ torch.cholesky_solve(y[:, None], factor)[:, 0]
        return [(0.5 * fit + factor.diagonal().log().sum()) / len(x)]

    return training(logs, losses)


def conjugate_gradients(dtype: torch.dtype) -> Program:
    """GPyTorch's posterior mean at 1024 points, given 16,384."""
    import gpytorch

    (x, y), (wanted, _) = _samples(16384, dtype), _samples(1024, dtype)

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, points: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))

    model = Model().to(dtype)

    def predict() -> list[Tensor]:
        model.train().eval()  # which forgets the last solve
        settings = gpytorch.settings
        with torch.no_grad(), settings.skip_posterior_variances(), settings.eval_cg_tolerance(1e-4):
            return [model(wanted).mean]

    return predict


def ridge_regression(dtype: torch.dtype) -> Program:
    """The normal equations, for 100,000 samples of 4096 features and 100 targets."""
    x, y = torch.randn(100_000, 4096).to(dtype), torch.randn(100_000, 100).to(dtype)

    def fit() -> list[Tensor]:
        gram = x.T @ x
        gram.diagonal().add_(1.0)
        return [torch.cholesky_solve(x.T @ y, torch.linalg.cholesky(gram))]

    return fit


def lu_solve(dtype: torch.dtype) -> Program:
    a, b = torch.randn(8192, 8192).to(dtype), torch.randn(8192, 64).to(dtype)
    return lambda: [torch.linalg.solve(a, b)]


def complex_products(dtype: torch.dtype) -> Program:
    """U·ρ·Uᴴ, at 4096×4096."""
    u, rho = torch.view_as_complex(torch.randn(2, 4096, 4096, 2).to(dtype))
    return lambda: [u @ rho @ u.mH]


def nearest_neighbours(dtype: torch.dtype) -> Program:
    """The distances from 4096 queries to their ten nearest of 204,800 points."""
    queries, points = torch.randn(4096, 768).to(dtype), torch.randn(204_800, 768).to(dtype)
    return lambda: [torch.cdist(queries, points).topk(10, largest=False).values]
