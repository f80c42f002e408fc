"""The CUDA backend, its tuner, and the request and report that it shares with the reference."""
