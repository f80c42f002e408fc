"""Convolution under `enable`. A CPU runs the NumPy reference."""

import contextlib
import functools
import itertools
import math
import random

import pytest
from torch_cases import default_flags, raise_pytorchs_errors, randn, same, torch, tsr

from bench.accuracy_rule import shortfalls
from bench.convolution_data import FAMILIES
from tsr_cutlass._convolution import costs, loading
from tsr_cutlass._convolution.loading import Loading
from tsr_cutlass._runtime.eviction import RandomCache
from tsr_cutlass._torch import convolution, internals

nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:no GPU")


@pytest.fixture
def device(device, replace_on, request):
    if device == "cuda":
        request.getfixturevalue("sm90")
    with default_flags():
        torch.backends.cudnn.allow_tf32 = False
        yield replace_on(device)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def outcome(function, inputs, d_y, dtype=torch.float32):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, d_y.to(dtype))]


@contextlib.contextmanager
def taking():
    with tsr.enable(1e-2, hand_back=False) as enabled:
        yield
    assert list(enabled.summary()["convolution"]) == ["taken"]


def check(function, inputs, d_y):
    with taking():
        ours = outcome(function, inputs, d_y)
    theirs, exact = outcome(function, inputs, d_y), outcome(function, inputs, d_y, torch.float64)
    for name, *arrays in zip(("y", "d_x", "d_w"), ours, theirs, exact, strict=False):
        assert arrays[0].shape == arrays[1].shape
        steps = zip(*(x.stride() for x in arrays[:2]), arrays[0].shape, strict=True)
        # With one channel, cuDNN's gradients do not follow PyTorch's own rule for layouts.
        assert all(a == b or n == 1 for a, b, n in steps) or (
            name != "y" and 1 in inputs[1].shape[:2]
        )
        # The rows are pixels, and the columns channels.
        wrong = shortfalls(*(x.movedim(1, -1).flatten(0, -2) for x in arrays))
        assert not wrong, (name, wrong)
    same(ours[3:], theirs[3:], 1e-5)
    return ours


def drawn(device, family, function, x, w, is_transposed=False):
    x, w = torch.randn(x, device=device), torch.randn(w, device=device)
    d_y = torch.randn_like(function(x, w))
    FAMILIES[family](x, w.transpose(0, 1) if is_transposed else w, d_y)
    return x, w, d_y


def padded(x, w):
    return functional.conv2d(x, w, padding=1)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("family", FAMILIES)
def test_accuracy(device, family, layout):
    shapes = (
        ((4, 96, 30, 30), (160, 96, 3, 3)) if device == "cuda" else ((2, 32, 5, 12), (12, 32, 3, 3))
    )
    x, w, d_y = drawn(device, family, padded, *shapes)
    check(padded, [layout(x), layout(w)], layout(d_y))


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(device, seed):
    dice = random.Random(seed)
    for _ in range(25 if device == "cuda" else 4):
        rank, is_transposed = dice.randint(1, 3), dice.random() < 0.4
        most = (300, 40, 12)[rank - 1] if device == "cuda" else (30, 6, 3)[rank - 1]
        counts = [1, 3, 12, 32, 50, 64, 72, 128, 200] if device == "cuda" else [1, 3, 12, 32]
        taps, stride, dilation = ([dice.randint(1, n) for _ in range(rank)] for n in (4, 3, 2))
        padding = [dice.randint(0, n // 2 + (not is_transposed)) for n in taps]
        sizes = [
            dice.randint(1, most) + d * (n - 1) + 2 for n, d in zip(taps, dilation, strict=True)
        ]
        given, made = dice.choice(counts), dice.choice(counts)
        # Hostile data leaves a pixel of few channels with one that matters, whose error is luck.
        family = dice.choice(list(FAMILIES)) if min(given, made) > 12 else "positive"
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        if is_transposed:
            options["output_padding"] = [dice.randrange(n) for n in stride]
        convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{rank}d")

        def function(*inputs, convolve=convolve, options=options):
            return convolve(*inputs, **options)

        shapes = (
            (dice.randint(2, 4), given, *sizes),
            (*(made, given)[:: -1 if is_transposed else 1], *taps),
        )
        print(family, convolve.__name__, shapes, options)
        arrays = drawn(device, family, function, *shapes, is_transposed)
        x, w, d_y = (channels_last(y) if dice.random() < 0.35 and rank > 1 else y for y in arrays)
        bias = (
            [torch.randn(made, device=device)]
            if family == "Gaussian" or dice.random() < 0.3
            else []
        )
        check(function, [x, w, *bias], d_y)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("family", ["after a ReLU", "channels that oppose the weights"])
@pytest.mark.parametrize(
    ("x", "w", "stride"),
    [
        ((16, 64, 56, 56), (256, 64, 1, 1), 1),
        ((16, 256, 14, 14), (64, 256, 1, 1), 1),
        ((16, 512, 7, 7), (512, 512, 3, 3), 1),
        ((16, 128, 28, 28), (128, 128, 3, 3), 2),
        ((16, 256, 28, 28), (512, 256, 1, 1), 2),
        ((16, 1024, 7, 7), (256, 1024, 1, 1), 1),
        ((8, 50, 100, 101), (60, 50, 7, 7), 2),
    ],
)
def test_a_networks_layers_and_their_bits_repeat(sm90, replace_on, family, x, w, stride, layout):
    def function(x, w):
        return functional.conv2d(x, w, None, stride, w.shape[2] // 2)

    *inputs, d_y = map(layout, drawn(replace_on("cuda"), family, function, x, w))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        first = check(function, inputs, d_y)
    with taking():
        assert all(map(torch.equal, first, outcome(function, inputs, d_y)))


@pytest.mark.gpu
@pytest.mark.parametrize("way", list(Loading))
@pytest.mark.parametrize("family", ["after a ReLU", "a field that fades", "one huge pixel"])
def test_every_way_of_loading(sm90, replace_on, monkeypatch, way, family):
    choices, used = loading.choices, []

    def only(product):
        found = [x for x in choices(product) if x == way]
        used.extend(found)
        return found or choices(product)

    monkeypatch.setattr(loading, "choices", only)
    monkeypatch.setattr(convolution, "_known", RandomCache())
    costs.choose.cache_clear()
    dice = random.Random(0)
    for rank, stride, given, made in itertools.product([1, 2, 3], [1, 2], [52, 96], [60, 136]):
        taps = 1 if way is Loading.POINTWISE else dice.randint(1, 3)
        options = {"stride": stride, "padding": taps // 2, "dilation": dice.randint(1, 2)}
        function = functools.partial(getattr(functional, f"conv{rank}d"), **options)
        shapes = (
            (3, given, *[(1500,), (35, 44), (7, 13, 20)][rank - 1]),
            (made, given, *[taps] * rank),
        )
        arrays = drawn(replace_on("cuda"), family, function, *shapes)
        is_last = way is Loading.MAPPED or (way is Loading.PRESPLIT and dice.random() < 0.5)
        x, w, d_y = map(channels_last, arrays) if is_last and rank > 1 else arrays
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            check(function, [x, w], d_y)
        if family == "after a ReLU":
            x[(1, 3, *[2] * rank)] = math.nan
            with taking():
                found = function(x, w)
            reached = function(x.isnan().double(), torch.ones_like(w).double()) > 0.5
            assert torch.equal(found.isnan(), reached)
    costs.choose.cache_clear()
    assert used


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_inf_and_nan_reach_only_their_windows(device, stride, value):
    def function(x, w):
        return functional.conv2d(x, w, None, stride, 1)

    x, w, d_y = drawn(device, "Gaussian", function, (2, 12, 13, 13), (10, 12, 3, 3))
    x[1, 3, 6, 7] = d_y[0, 4, 3, 2] = value
    with taking():
        ours = outcome(function, [x, w], d_y)
    x, w, d_y = x.cpu(), w.cpu(), d_y.cpu()  # cuDNN's Winograd and FFT kernels spread them
    for found, exact in zip(ours, outcome(function, [x, w], d_y, torch.float64), strict=True):
        torch.testing.assert_close(found.cpu(), exact.float(), rtol=0, atol=1e-4, equal_nan=True)


def test_views_that_are_not_dense_or_not_aligned(device):
    x, w = torch.randn(3, 24, 12, 25, device=device), torch.randn(1 + 8 * 12 * 9, device=device)
    x, w = x[:, ::2, 1:, ::2], w[1:].view(8, 12, 3, 3)
    check(padded, [x, w], torch.randn(8, 1, 1, device=device).expand(3, 8, 11, 13))
    with taking():
        unbatched = padded(x[0], w)
    same(unbatched, padded(x[0], w))


def test_only_the_gradients_that_are_wanted(device):
    layer, x = nn.Conv2d(8, 8, 3, device=device), torch.randn(2, 8, 9, 9, device=device)
    for wanted in x.requires_grad_(), layer.weight:
        with taking():
            ours = torch.autograd.grad(layer(x).square().sum(), wanted)
        same(ours, torch.autograd.grad(layer(x).square().sum(), wanted))


def test_an_input_of_which_only_the_shape_matters_is_not_copied(device, monkeypatch):
    x, w, d_y = randn(device, (2, 8, 9, 9), (4, 8, 3, 3), (2, 4, 7, 7))
    made, empty = [], internals.empty
    monkeypatch.setattr(internals, "empty", lambda *args: made.append(args[1]) or empty(*args))

    def gradients():
        return nn.grad.conv2d_input(x.shape, w, d_y), nn.grad.conv2d_weight(x, w.shape, d_y)

    with taking():
        ours = gradients()
    same(ours, gradients())
    assert made.count(x.shape) == made.count(w.shape) == 1


def test_a_known_shape_of_another_kind(device):
    x, w = randn(device, (2, 8, 9, 9), (4, 8, 3, 3))
    zero = torch._efficientzerotensor(x.shape, device=device)  # which has no memory
    with taking():
        assert functional.conv2d(x, w).any() and not functional.conv2d(zero, w).any()
    raise_pytorchs_errors([lambda: functional.conv2d(x.double(), w)])


@pytest.mark.parametrize("how", ["twice", "compiled", "in a CUDA graph"])
def test_inside_a_program(device, how):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, 2), nn.Tanh(), nn.ConvTranspose2d(16, 8, 2, 2))
    model, x = model.to(device), torch.randn(2, 8, 11, 11, device=device, requires_grad=True)
    backend = "inductor" if device == "cuda" else "aot_eager"

    def gradients(run=model):
        loss = run(x).square().sum()
        if how == "twice":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, [model[0].weight, model[2].weight])

    with taking():
        ours = gradients(torch.compile(model, backend=backend) if how == "compiled" else model)
        if how == "in a CUDA graph" and device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                ours = gradients()
            graph.replay()
    same(ours, gradients(), 3e-6)


def test_what_goes_back_and_why(device):
    x = torch.randn(2, 8, 9, 9, device=device)

    def reason(layer, hand_back=False, tf32=False):
        with tsr.enable(hand_back=hand_back) as enabled:
            torch.backends.cudnn.allow_tf32 = tf32
            ours = layer.to(device)(x)
        assert torch.equal(ours, layer(x))
        return " ".join(enabled.summary()["convolution"])

    assert "sooner" in reason(nn.Conv2d(8, 8, 3), hand_back=True)
    assert "grouped" in reason(nn.Conv2d(8, 8, 3, groups=2))
    assert "TF32" in reason(nn.Conv2d(8, 8, 3), tf32=True)


def test_bad_input_gets_pytorchs_errors(device):
    x, w = torch.randn(2, 8, 9, 9, device=device), torch.randn(8, 8, 3, 3, device=device)
    calls = (
        lambda: functional.conv2d(x, w[:, :4]),
        lambda: functional.conv2d(x[..., :2], w),
        lambda: functional.conv2d(x, w, x[0, 0, 0]),
        lambda: functional.conv2d(x, w.double()),
        lambda: functional.conv2d(x, w, stride=0),
        lambda: functional.conv2d(x, w, padding=-1),
        lambda: functional.conv2d(x, w, dilation=0),
        lambda: functional.conv2d(x, w, stride=(1, 1, 1)),
        lambda: functional.conv2d(x, w[0]),
        lambda: functional.conv_transpose2d(x, w, padding=9),
    )
    raise_pytorchs_errors(calls)
