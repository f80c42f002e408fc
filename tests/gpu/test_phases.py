"""The cast in phases shares its counters with every other such cast that is running."""

import numpy as np
import pytest
from helpers import Reference, partly_cancelling

from tsr_cutlass import Plan
from tsr_cutlass._gemm.cast import cast

pytestmark = pytest.mark.gpu
STREAMS, ROUNDS = 24, 12  # more calls than there are counters, so one that is kept would show


@pytest.fixture
def products(torch, scored, monkeypatch):
    """A plan, and for each stream its operands and its result. Some guessed scales overflow."""
    monkeypatch.setattr(cast, "cluster_for", lambda *_: None)
    plan, found = Plan(2e-3), []
    for shape in (200, 300, 1101), (700, 130, 2500), (130, 140, 400):
        a, b = partly_cancelling(*shape)
        a[-1, 100] = 1e6
        pair = [torch.from_numpy(np.ascontiguousarray(x)).cuda() for x in (a, b)]
        d, report = plan.run_with_report(*pair)
        Reference(a, b).check(d.cpu().numpy(), report)
        assert report.recovered.any() and not report.recovered.all()
        found.append((pair, d))
    torch.cuda.synchronize()
    return plan, [(torch.cuda.Stream(), *found[i % len(found)]) for i in range(STREAMS)]


def behind_a_gate(torch, streams):
    """Holds the streams back while their work is queued, so that it then runs all at once."""
    torch.cuda._sleep(50_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


def test_many_streams_at_once(torch, products):
    (plan, work), results = products, []
    behind_a_gate(torch, [stream for stream, *_ in work])
    for stream, pair, expected in work * ROUNDS:
        with torch.cuda.stream(stream):
            results.append((plan.run(*pair), expected))
    torch.cuda.synchronize()
    assert all(torch.equal(*x) for x in results)


def test_many_graphs_replayed_at_once(torch, products):
    (plan, work), graphs, results = products, [], []
    for stream, pair, expected in work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            plan.run(*pair)
            d = plan.run(*pair)
            graph.capture_end()
        graphs.append((stream, graph, d, expected))
    behind_a_gate(torch, [stream for stream, *_ in work])
    for stream, graph, d, expected in graphs * ROUNDS:
        with torch.cuda.stream(stream):
            d.fill_(np.nan)
            graph.replay()
            results.append((d.clone(), expected))
    torch.cuda.synchronize()
    assert all(torch.equal(*x) for x in results)
