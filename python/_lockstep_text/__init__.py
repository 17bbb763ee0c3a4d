"""What lockstep-tokenize is made of. None of it is public."""
