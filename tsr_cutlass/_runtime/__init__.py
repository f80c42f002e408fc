"""What every operation needs to build and launch kernels. It imports no operation.

An operation defines its kernels' parameters as structs (abi.py), and describes each kernel's build
(jit/source.py). For a set of shapes it plans a program (program.py) at symbolic addresses
(workspace.py), loads it (executable.py) and caches it (eviction.py). Each call then supplies only
addresses and scalars.
"""
