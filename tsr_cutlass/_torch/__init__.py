"""The PyTorch integration.

`enable` (replacement.py) and `intercept` (interception.py) catch aten's calls and pass them to a
Policy (policy.py). The custom operators are in operators.py and fusion.py, and their rules in
autograd.py and sharding.py. Importing a module registers them. All compute with a cached Plan.
"""
