"""Benchmarks, and the inputs that they run on."""
