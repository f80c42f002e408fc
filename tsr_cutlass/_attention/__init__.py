"""Fused attention at FP32's accuracy, on Hopper. docs/design/attention.md explains it."""
