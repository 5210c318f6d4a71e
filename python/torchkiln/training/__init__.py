"""Training: one compiled step of forward pass, backward pass and update, and data sets to run it on."""
