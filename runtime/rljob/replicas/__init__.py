"""The coordinator's side of inference: which replica samples, under which adapter."""
