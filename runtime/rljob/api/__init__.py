"""The RLJob API and the messages between its processes. Free of torch."""
