"""Training: one compiled step of forward pass, backward pass and update."""
