"""Finds the compiler, and builds and caches cubins. It knows nothing of GEMM."""
