"""Why an episode ended without a score. These pass from its process to the event loop."""


class EnvironmentFailed(Exception):
    """An episode cannot go on, and is not scored. The message says why."""


class NoSession(EnvironmentFailed):
    """The environment's server is full or away, so the episode has not begun."""
