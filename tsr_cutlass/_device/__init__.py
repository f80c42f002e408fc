"""CUDA headers that any operation may include."""
