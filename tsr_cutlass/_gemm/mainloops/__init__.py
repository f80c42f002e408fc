"""The loops over K that the first pass and the engines share."""
