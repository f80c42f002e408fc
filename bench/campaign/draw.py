"""Cases. Each depends only on the seed, its number and the device."""

import dataclasses
import math
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsr_cutlass import Plan

from .families import FAMILIES, FLT_MAX, TILE, count, normal, uniform

Batch = tuple[int, ...]

_LIMITS = {"cuda": (6e10, 5e7), "cpu": (3e7, 3e5)}  # on M·N·K, and on the entries of one array
_TAUS = (1e-1, 1e-2, 2e-3, 2e-3, 2e-3, 1e-3, 5e-4, 1e-4, 1e-5, 1e-6, 1e-7, 0.0, 0.0)
_KINDS = ("square", "square", "thin", "tall", "shallow", "deep", "batched", "broadcast")
_TWISTS = ("centred", "halves", "huge", "tiny", "apart", "opposed", "nonfinite")
_PAIRINGS = ("gram_view", "gram_copy", "repeated_rows")
_LAYOUTS = ("rows", "columns", "padded", "padded_columns", "stepped")
_NARROW = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8)
_WITH_INF = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclasses.dataclass
class Case:
    a: Tensor
    b: Tensor
    c: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    prepare: bool = False
    symmetric: bool = False  # whether D must equal its transpose
    period: int = 0  # unless 0, rows of A this far apart are equal, and there is no C
    text: str = ""


def device_for(backend: str) -> str:
    return "cuda" if backend != "numpy" and torch.cuda.is_available() else "cpu"


def _log_between(r: Random, low: int, high: int) -> int:
    return round(math.exp(r.uniform(math.log(low), math.log(high))))


def _shape(r: Random, device: str, square: bool) -> tuple[Batch, Batch, int, int, int]:
    """The batch dimensions of A and of B, then M, N and K."""

    def side(low: int, high: int) -> int:
        n = _log_between(r, low, high)
        return max(1, n // TILE * TILE + r.choice((-1, 0, 1, 2))) if r.random() < 0.5 else n

    most_work, most_entries = _LIMITS[device]
    while True:
        kind = r.choice(_KINDS)
        m, n, k = side(100, 6000), side(100, 6000), _log_between(r, 33, 9000)
        left: Batch = ()
        right: Batch = ()
        if kind == "thin":
            m, n = r.sample((_log_between(r, 1, 130), side(100, 100_000)), 2)
        elif kind == "tall":  # the long operand is likely to be converted on chip
            m, n = r.sample((side(60, 300), side(3000, 30_000)), 2)
            k = 4 * _log_between(r, 256, 2000)
        elif kind == "shallow":
            k = _log_between(r, 4, 64)
        elif kind == "deep":
            m, n, k = side(1, 1500), side(1, 1500), _log_between(r, 9000, 300_000)
        elif kind != "square":
            m, n, p, q = side(30, 700), side(30, 700), _log_between(r, 2, 200), r.randint(2, 6)
            left = right = (p,)
            if kind == "broadcast":
                pairs: list[list[Batch]] = [[(p,), ()], [(p, 1), (q,)], [(q, p), (q, 1)]]
                left, right = r.sample(r.choice(pairs), 2)
        if square:
            right, n = left, m
        total = math.prod(np.broadcast_shapes(left, right))
        if total * m * n * k <= most_work and total * max(m * n, m * k, n * k) <= most_entries:
            return left, right, m, n, k


def _twisted(r: Random, twist: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    k = a.shape[-1]
    if twist == "centred":
        return a, b - b.mean(-1, keepdim=True)
    if twist == "halves":
        return a, b * torch.where(count(k) < k // 2, 1, -1)
    if twist == "opposed":
        rate = r.choice((0.05, 0.15, 0.3)) * uniform(k)
        up, down = ((count(x.shape[-2])[:, None] % TILE * rate).exp() for x in (b, a))
        return a / down, b * up
    if twist in ("huge", "tiny", "apart"):
        power = {"huge": r.uniform(34, 38.5), "tiny": r.uniform(-45, -34), "apart": 0}[twist]
        share = r.uniform(max(-44, power - 38), min(38, power + 44))
        a, b = (x / x.abs().max().clamp(min=1e-200) for x in (a, b))
        return a * 10**share, b * 10 ** (power - share)
    return a, b


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        x = _as_type(x, torch.float32)
        return torch.complex(x, x.roll(1, -1))
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return x.clamp(limits.min, limits.max).to(dtype)


def _types(r: Random) -> list[torch.dtype]:
    f32, f64 = torch.float32, torch.float64
    others = [f64, f64], [f32, f64], [torch.complex64] * 2, [r.choice(_NARROW), f32]
    return r.choice([[f32, f32]] * 12 + [*others, r.choices(_NARROW, k=2)])


def _plant_inf_and_nan(r: Random, a: Tensor, b: Tensor) -> None:
    for x in r.choice(([a], [b], [a, b])):
        for _ in range(r.choice((1, 1, 6)) if x.dtype in _WITH_INF else 0):
            row, k = map(r.randrange, x.shape[-2:])
            x[..., row, k] = r.choice((math.nan, math.inf, -math.inf))


def restride(r: Random, x: Tensor, layouts: tuple[str, ...] = _LAYOUTS) -> Tensor:
    """The same values in another layout, amid NaN that must not be read."""
    layout = r.choice(layouts)
    y = x.mT if layout.endswith("columns") else x
    step, pad = 1 + (layout == "stepped"), r.randint(1, 5) * layout.startswith("padded")
    room = y.new_empty((*y.shape[:-1], step * y.shape[-1] + pad))
    room.view(-1).view(torch.uint8).fill_(255)
    view = room[..., pad::step].copy_(y)
    return view.mT if layout.endswith("columns") else view


def _add_c(r: Random, case: Case, kind: str) -> None:
    m, n, case.beta = case.a.shape[-2], case.b.shape[-1], r.choice((1.0, 1.0, -0.7))
    if kind == "residual":
        product = (case.a.double() @ case.b.double()).nan_to_num()
        c = -case.alpha / case.beta * product * (1 - 10 ** r.uniform(-6, 0))
    elif kind == "mask":
        c = (count(n) > count(m)[:, None]).double() * r.choice((-1e9, -FLT_MAX))
    else:
        c = normal(m if kind == "gaussian" else 1, n) * 10 ** r.uniform(-2, 4)
    case.c = restride(r, _as_type(c, torch.float32))


def _arrays(r: Random, device: str) -> Case:
    pairing, twist = r.choice(("none",) * 9 + _PAIRINGS), r.choice(("none",) * 6 + _TWISTS)
    is_gram = pairing.startswith("gram")
    left, right, m, n, k = _shape(r, device, is_gram)
    names, types = r.choices(list(FAMILIES), k=2), _types(r)
    names = names[:1] * 2 if is_gram or r.random() < 0.3 else names
    a, b = (
        FAMILIES[name](r, math.prod(batch), rows, k).reshape(*batch, rows, k)
        for name, batch, rows in zip(names, (left, right), (m, n), strict=True)
    )
    a, b = _twisted(r, twist, a, b)
    period = _log_between(r, 1, m) if pairing == "repeated_rows" else 0
    if period:
        a = a[..., torch.arange(m) % period, :]
    a, b = _as_type(a, types[0]), _as_type(b, types[1])
    if twist == "nonfinite":
        _plant_inf_and_nan(r, a, b)
    a = restride(r, b if is_gram else a)  # most twists change B
    b = a.mT if pairing == "gram_view" else restride(r, (a if is_gram else b).mT)

    case = Case(a, b, prepare=r.random() < 0.15)
    case.alpha = r.choice((1.0, 1.0, 1.0, -1.0, 0.3, 1 / k, 10 ** r.uniform(-20, 20)))
    addend = r.choice(("none",) * 5 + ("gaussian", "bias", "residual", "mask"))
    addend = "none" if a.is_complex() else addend
    if addend != "none":
        _add_c(r, case, addend)
    case.symmetric = pairing == "gram_view" and case.c is None and not case.prepare
    case.period = period if case.c is None and twist != "nonfinite" else 0
    case.text = (
        f"{names[0]} {tuple(a.shape)} {a.dtype} @ {names[1]} {tuple(b.shape)} {b.dtype}, "
        f"twist={twist} pairing={pairing} C={addend} alpha={case.alpha:.3g} beta={case.beta} "
        f"prepare={case.prepare}"
    ).replace("torch.", "")
    return case


def _marginal_tau(case: Case, backend: str) -> float | None:
    """The tau at which half of the tiles only just pass."""
    plan = Plan(0.5, backend=backend)
    report = plan.run_with_report(case.a, case.b, case.c, alpha=case.alpha, beta=case.beta)[1]
    scores = report.scores[(report.scores > 0) & (report.scores < 0.1)]
    if not scores.size:
        return None
    median = float(np.median(scores))
    return 1.001 * median / (1 - median)


def draw(seed: int, number: int, backend: str) -> Case:
    r, device = Random(f"{seed} {number}"), device_for(backend)
    torch.manual_seed(r.getrandbits(63))
    with torch.device(device):
        case = _arrays(r, device)
    case.settings = {
        "tau": r.choice(_TAUS),
        "recovery": r.choice(("auto",) * 6 + ("fp32", "fp64")),
        "atol": 10 ** r.uniform(-6, 0) if r.random() < 0.1 else 0.0,
        "backend": backend,
    }
    if r.random() < 0.3:
        case.settings["tau"] = _marginal_tau(case, backend) or case.settings["tau"]
    case.text += f" {case.settings}"
    return case
