"""What every other package builds on: the vocabulary, errors, and calls between processes."""
