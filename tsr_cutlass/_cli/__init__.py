"""One module per command, each with `configure(parser)` and `execute(arguments)`.

The CUDA modules are imported by the commands that use them, so `info` runs without them.
"""
