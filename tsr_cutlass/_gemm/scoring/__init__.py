"""Decides which tiles are accepted, and which engine takes each of the others."""
