"""What follows the multiplication: reductions, epilogues and the mirror."""
