"""A randomised campaign against the promises of docs/reference/accuracy.md. Needs PyTorch."""
