"""DTensor sharding, on two CPU ranks over gloo on loopback. They run this file, and fork."""

import contextlib
import datetime
import itertools
import os
import signal
import socket
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")


def test_two_ranks(tmp_path):
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        pytest.skip("needs PyTorch with gloo")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = subprocess.Popen(command, env=env, process_group=0)
    try:
        assert ranks.wait(180) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ranks.pid, signal.SIGKILL)


def check_on_one_rank():
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )

    import tsr_cutlass.torch as tsr

    mesh, whole = init_device_mesh("cpu", (2,)), Replicate()
    torch.manual_seed(0)

    def same(actual, expected):
        torch.testing.assert_close(actual.full_tensor(), expected, rtol=2e-6, atol=1e-5)

    def check(function, shapes, placements, expected=None):
        plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
        pairs = zip(plain, placements, strict=True)
        spread = [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in pairs]
        result = getattr(tsr, function)(*spread, tau=0, backend="numpy")
        reference = (torch.matmul if function == "matmul" else torch.nn.functional.linear)(*plain)
        assert not result.placements[0].is_partial(), (shapes, placements)
        assert expected in (None, result.placements[0]), (shapes, placements, result.placements)
        same(result, reference)
        grad = torch.randn_like(reference)
        result.backward(distribute_tensor(grad, mesh, result.placements))
        reference.backward(grad)
        for ours, theirs in zip(spread, plain, strict=True):
            same(ours.grad, theirs.grad)

    matrices = (41, 48), (48, 37)  # odd sizes give uneven shards
    check("matmul", matrices, (Shard(0), whole), Shard(0))
    check("matmul", matrices, (whole, Shard(1)), Shard(1))
    check("matmul", matrices, (Shard(1), Shard(0)))
    check("matmul", ((4, 6, 48), (4, 48, 8)), (Shard(0), Shard(0)), Shard(0))
    check("matmul", ((4, 6, 48), (1, 48, 8)), (Shard(0), whole), Shard(0))
    check("matmul", ((48,), (4, 48, 8)), (whole, Shard(2)), Shard(1))
    check("matmul", ((4, 6, 48), (48,)), (Shard(1), whole), Shard(1))
    check("matmul", ((48,), (48,)), (Shard(0), Shard(0)), whole)
    layer = (4, 6, 48), (8, 48), (8,)
    check("linear", layer, (Shard(0), whole, whole), Shard(0))
    check("linear", layer, (Shard(1), whole, whole), Shard(1))
    check("linear", layer, (whole, Shard(0), Shard(0)), Shard(2))
    check("linear", layer[:2], (Shard(2), Shard(1)))

    # The halves of K cancel. Summing each rank's FP16 product would be 4% off.
    x, noise, y = torch.randn(3, 128, 128)
    A, B = torch.cat([x, 1e-2 * noise - x], 1), torch.cat([y, y])
    half = A[:, :128] if mesh.get_rank() == 0 else A[:, 128:]
    operands = [
        (distribute_tensor(A, mesh, [Shard(1)]), distribute_tensor(B, mesh, [Shard(0)])),
        (DTensor.from_local(half, mesh, [Partial()]), distribute_tensor(y, mesh, [whole])),
    ]
    exact = A.double() @ B.double()
    for (left, right), tau in itertools.product(operands, (2e-3, 1e-4)):
        result = tsr.matmul(left, right, tau, backend="numpy")
        assert not result.placements[0].is_partial()
        assert (result.full_tensor() - exact).norm() < tau * exact.norm()


if __name__ == "__main__":
    import tsr_cutlass.torch  # noqa: F401  (it takes seconds, so the ranks share it)

    child = os.fork()
    store = torch.distributed.FileStore(sys.argv[1], 2)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=0 if child else 1, world_size=2, timeout=datetime.timedelta(0, 90)
    )
    check_on_one_rank()
    torch.distributed.destroy_process_group()
    sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
