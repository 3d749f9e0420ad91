"""Full weights on a replica: one copy of the model on disk, patched and swapped into vLLM."""
