"""Agents: programs that play episodes through the OpenAI API, and the gateway that they call."""
