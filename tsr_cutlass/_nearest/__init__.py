"""Exact nearest neighbours from an FP16 first pass. docs/design/nearest.md explains it."""
