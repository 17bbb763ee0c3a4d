"""What lockstep.accelerate, lockstep.transformers and lockstep.lightning share."""
