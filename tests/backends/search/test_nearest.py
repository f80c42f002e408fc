"""`nearest` and `Index` keep their worst-case promise, on every backend."""

import copy
import random
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from helpers import settled_memory
from scipy.spatial.distance import cdist

from bench.search_data import FAMILIES, drawn
from tsr_cutlass import Index, nearest
from tsr_cutlass._nearest import reference

METRICS = "euclidean", "cosine", "inner_product"
PROMISE = 2.0**-20


def check(found, queries, points, k, metric="euclidean"):
    (distances, indices), q, x = found, queries.astype(np.float64), points.astype(np.float64)
    assert (distances.dtype, indices.dtype) == (np.float32, np.int64)
    assert distances.shape == indices.shape == (len(q), k)
    if metric == "inner_product":
        exact, distances = -q @ x.T, -distances
        sizes = np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(x, axis=1))
    else:
        exact = cdist(q, x, metric)
        sizes = exact if metric == "euclidean" else np.ones_like(exact)
    own, margins = (np.take_along_axis(y, indices, 1) for y in (exact, PROMISE * sizes))
    assert ((abs(distances - own) <= margins) | np.isinf(own.astype(np.float32))).all()
    steps, index_steps = np.diff(distances), np.diff(indices)
    assert ((steps > 0) | (index_steps > 0) & ~(steps < 0)).all()
    np.put_along_axis(exact, indices, np.inf, 1)
    is_finite = np.isfinite(distances[:, -1])
    assert ((exact + PROMISE * sizes).min(1) >= (own - margins).max(1))[is_finite].all()


@pytest.mark.filterwarnings("ignore:.* encountered in")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_promise(backend, family, metric):
    sizes = (20, 3000, 24) if backend == "numpy" else (300, 20000, 72)
    queries, points = drawn(family, *sizes)
    for k in (1, 10) if backend == "numpy" else (1, 10, 100):
        check(nearest(queries, points, k, metric, backend=backend), queries, points, k, metric)


@pytest.mark.filterwarnings("ignore:.* encountered in")
@pytest.mark.parametrize("seed", range(4))
def test_random_searches(backend, seed):
    dice = random.Random(seed)
    for _ in range(4 if backend == "numpy" else 30):
        count = dice.randint(1, dice.choice([40, 600, 3000 if backend == "numpy" else 30000]))
        sizes = dice.randint(1, 30 if backend == "numpy" else 400), count, dice.randint(2, 200)
        k, metric = dice.randint(1, min(count, dice.choice([3, 40, 256]))), dice.choice(METRICS)
        queries, points = drawn(family := dice.choice(FAMILIES[:-1]), *sizes, seed)
        print(family, sizes, k, metric)
        check(nearest(queries, points, k, metric, backend=backend), queries, points, k, metric)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_distances_whose_squares_are_past_float32(backend, size):
    queries, points = (np.float32(size) * x for x in drawn("Gaussian", 9, 2000, 20))
    check(nearest(queries, points, backend=backend), queries, points, 10)


@pytest.mark.parametrize("metric", METRICS[:2])
@pytest.mark.parametrize("copies", [3, 2000])
def test_a_point_is_at_zero_from_its_copies_which_come_in_order(backend, metric, copies):
    _, points = drawn("far from the origin", 0, 8000, 40)
    places = np.sort(np.random.default_rng(0).choice(len(points), copies, replace=False))
    points[places] = points[places[0]]
    distances, indices = nearest(points[places[-1:]], points, 2, metric, backend=backend)
    assert distances.tolist() == [[0, 0]] and indices.tolist() == [list(places[:2])]


def test_points_whose_slack_is_past_float32(backend):
    points = np.float32(1e-20) * drawn("Gaussian", 0, 2000, 8)[1]
    points[200], points[300] = 1e15, 3e15
    assert nearest(np.ones(8, np.float32), points, 1, "inner_product", backend=backend)[1] == [300]


def test_ordinary_data_leaves_few_points_in_doubt(monkeypatch):
    measured, measure = [], reference._measure

    def counting(points, q, wanted, keys):
        measured.append(wanted.sum())
        measure(points, q, wanted, keys)

    monkeypatch.setattr(reference, "_measure", counting)
    for metric in METRICS:
        queries, points = (x + 3 for x in drawn("Gaussian", 50, 50000, 32))
        nearest(queries, points, 10, metric, backend="numpy")
        assert measured[-1] < 50 * 50


@pytest.mark.parametrize("metric", METRICS)
def test_what_is_not_finite_ranks_last(backend, metric):
    queries, points = drawn("Gaussian", 6, 70, 12)
    points[0, 3], points[40, 0], points[9] = np.nan, -np.inf, 0
    queries[1, 2], queries[2, 2], queries[3] = np.nan, np.inf, 0
    last, unranked = ([0, 9, 40], [1, 2, 3]) if metric == "cosine" else ([0, 40], [1, 2])
    distances, indices = nearest(queries, points, 70, metric, backend=backend)
    assert np.isnan(distances[unranked]).all() and (indices[unranked] == np.arange(70)).all()
    good, kept = np.delete(np.arange(6), unranked), np.delete(np.arange(70), last)
    assert (indices[good, len(kept) :] == last).all()
    assert np.isnan(distances[good, len(kept) :]).all()
    for k in 1, 5:
        distances, indices = nearest(queries[good], points, k, metric, backend=backend)
        check((distances, np.searchsorted(kept, indices)), queries[good], points[kept], k, metric)


def test_arrays_of_every_kind(place):
    queries, points = drawn("Gaussian", 33, 700, 48)
    wider = np.repeat(points, 2, 1)
    for dtype in [x for x in place.dtypes if np.dtype(x).itemsize < 4] or ["float16"]:
        cases = (
            (queries, np.asfortranarray(points)),
            (queries[::2, 1:], wider[:, 2::2]),
            ((9 * queries).astype(dtype), (9 * points).astype(dtype)),
        )
        for q, x in cases:
            own_q, own_x = place.put(q, x)
            index = Index(own_x, "cosine", backend=place.backend)
            for found in (
                index.search(own_q, 7),
                nearest(own_q, own_x, 7, "cosine", backend=place.backend),
            ):
                assert type(found[0]) is type(found[1]) is type(own_q)
                check([place.get(y) for y in found], q, x, 7, "cosine")


def test_one_query_and_none(place):
    queries, points = drawn("Gaussian", 3, 300, 8)
    all_q, one, none, own = place.put(queries, queries[1], queries[:0], points)
    index = Index(own, backend=place.backend)
    for whole, single, empty in zip(
        *(map(place.get, index.search(x, 4)) for x in (all_q, one, none)), strict=True
    ):
        assert np.array_equal(single, whole[1])
        assert (empty.shape, empty.dtype) == ((0, 4), whole.dtype)


def test_an_index_keeps_its_own_points(place):
    queries, points = drawn("Gaussian", 3, 300, 8)
    own_q, own_x = place.put(queries, points.copy())
    index = Index(own_x, backend=place.backend)
    own_x[:] = 0
    check([place.get(x) for x in index.search(own_q)], queries, points, 10)
    assert len(index) == 300 and "300 points of width 8, by euclidean" in repr(index)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(index)


@pytest.mark.filterwarnings("ignore:no GPU")
def test_jax_gets_its_own_type_of_index():
    jax = pytest.importorskip("jax")
    queries, points = drawn("Gaussian", 5, 300, 8)
    distances, indices = nearest(jax.numpy.array(queries), jax.numpy.array(points))
    assert isinstance(indices, jax.Array) and indices.dtype == np.int32
    check((np.array(distances), np.array(indices, np.int64)), queries, points, 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"queries": np.ones((2, 5), np.float32)},
            "queries have width 5 but the points have width 8",
        ),
        ({"queries": np.ones((2, 2, 8), np.float32)}, "queries has shape"),
        ({"points": np.ones(8, np.float32)}, "points has shape"),
        ({"points": np.ones((0, 8), np.float32)}, "points has shape"),
        ({"points": np.ones((30, 8))}, "points has dtype float64"),
        ({"k": 31}, "k is 31, but there are only 30 points"),
        ({"k": 0}, "k must be from 1 to 256"),
        ({"k": 257}, "k must be from 1 to 256"),
        ({"k": 2.0}, "k must be an integer"),
        (
            {"metric": "l2"},
            "metric must be one of 'euclidean', 'cosine', 'inner_product', not 'l2'",
        ),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_input(change, message):
    call = dict(zip(("queries", "points"), drawn("Gaussian", 2, 30, 8), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        nearest(**{**call, "backend": "numpy", **change})


def agrees_with_scikit_learn(x, backend, metric):
    neighbors = pytest.importorskip("sklearn.neighbors")
    queries, points = x[::9], np.delete(x, slice(None, None, 9), 0)
    exact = neighbors.NearestNeighbors(n_neighbors=11, algorithm="brute", metric=metric)
    distances, indices = exact.fit(points.astype(np.float64)).kneighbors(queries.astype(np.float64))
    found = nearest(queries, points, 10, metric, backend=backend)
    np.testing.assert_allclose(found[0], distances[:, :10], rtol=PROMISE, atol=1e-7)
    has_no_tie = (np.diff(distances) > PROMISE * distances[:, 1:]).all(1)
    assert has_no_tie.mean() > 0.5
    assert np.array_equal(found[1][has_no_tie], indices[has_no_tie, :10])


@pytest.mark.parametrize("metric", METRICS[:2])
def test_on_scikit_learns_digits(backend, metric):
    digits = pytest.importorskip("sklearn.datasets").load_digits().data
    agrees_with_scikit_learn(digits.astype(np.float32), backend, metric)


@pytest.fixture(scope="module")
def embeddings():
    """Of sentences from Python's language reference."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        tokenizer = transformers.BertTokenizerFast.from_pretrained(name)
        model = transformers.BertModel.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][\w ,]{30,70}\.", text)))[:300]
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    with torch.no_grad():
        sums = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(sums).numpy()


@pytest.mark.parametrize("metric", METRICS[:2])
def test_on_sentence_embeddings(backend, embeddings, metric):
    agrees_with_scikit_learn(embeddings, backend, metric)


@pytest.mark.gpu
def test_ten_million_points_in_bounded_memory(gpu_backend, torch):
    torch.manual_seed(0)
    points = torch.randn(10_000_000, 64, device="cuda")
    points[5_000_000:] = points[0]
    queries = torch.cat([points[:2], points[1:5000] + 0.01])
    before = settled_memory(torch)
    distances, indices = nearest(queries, points, 256, backend=gpu_backend)
    assert torch.cuda.max_memory_allocated() - before <= points.nbytes // 2 + 2**30
    assert indices[0].tolist() == [0, *range(5_000_000, 5_000_255)] and not distances[0].any()
    assert indices[2:, 0].tolist() == list(range(1, 5000))
    exact = (points.double() - queries[-1]).norm(dim=1).topk(256, largest=False).values
    torch.testing.assert_close(distances[-1].double(), exact, rtol=PROMISE, atol=0)


@pytest.mark.gpu
def test_it_does_not_wait_for_the_gpu_and_can_be_captured(gpu_backend, torch):
    queries, points = (torch.from_numpy(x).cuda() for x in drawn("near copies", 99, 9000, 32))
    index, graph = Index(points, backend=gpu_backend), torch.cuda.CUDAGraph()
    expected = index.search(queries)
    torch.cuda._sleep(10**9)
    index.search(queries)
    assert not torch.cuda.current_stream().query()
    with torch.cuda.graph(graph):
        found = *index.search(queries), *nearest(queries, points, backend=gpu_backend)
    graph.replay()
    assert all(map(torch.equal, found, 2 * expected))
