"""Convolution as implicit GEMMs on the GEMM's engines. docs/design/convolution.md explains it."""
