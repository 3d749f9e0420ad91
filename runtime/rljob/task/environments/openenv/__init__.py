"""The client of an OpenEnv server, which runs in the environments' worker processes."""
