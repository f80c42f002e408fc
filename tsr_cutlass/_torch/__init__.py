"""The PyTorch operators, one module for each thing that PyTorch must be told about them."""
