"""Converts the operands to the forms that the other stages read."""
