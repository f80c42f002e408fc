"""The same algorithm in NumPy."""
