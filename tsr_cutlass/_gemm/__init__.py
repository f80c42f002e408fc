"""The matrix product. Each subfolder is one of its stages, and docs/design describes them."""
