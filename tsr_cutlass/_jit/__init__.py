"""Finds the compiler, builds and caches cubins, and loads them. Knows nothing about GEMM."""
