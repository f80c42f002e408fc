"""The ways of computing a product, and the choice among them."""
