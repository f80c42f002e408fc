"""The PyTorch integration.

`enable` (replacement.py) and `intercept` (interception.py) catch aten's calls and pass them to a
Policy (policy.py). The custom operators are in operators.py and fusion.py, and their rules in
autograd.py, batching.py and sharding.py. All of them compute with a cached Plan.
"""
