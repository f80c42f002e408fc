"""The kernels: device logic in headers, and in Python what to build and how to configure it."""
