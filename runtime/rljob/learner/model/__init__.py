"""The base model: loading, packing, the forward pass and router replay."""
