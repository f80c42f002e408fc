"""The pipeline, twice: numpy.py to be read, and cuda.py to be fast."""
