"""vLLM for a computer with no GPU, made from its makers' release files. For tests and the demo.

Clusters run vLLM's own images, and nothing here.
"""
