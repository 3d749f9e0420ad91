"""Keeps what torch.compile and Triton have built, so that a restart skips that. Free of torch."""
