"""Cholesky factorisation and triangular solves, with most of their arithmetic in our products."""
