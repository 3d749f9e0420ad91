"""The OpenAI APIs that the gateway speaks, a file for each."""
