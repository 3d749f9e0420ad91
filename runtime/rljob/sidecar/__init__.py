"""The only door to one vLLM server."""
