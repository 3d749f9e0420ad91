"""Text to tokens and back, in worker processes."""
