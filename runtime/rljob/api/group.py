"""Messages between the trainer's pods: the leader, which runs the coordinator, and its workers."""

from rljob.api.base import Message

GROUP_PORT = 8071
GROUP_TOKEN_VARIABLE = "RLJOB_GROUP_TOKEN"
"""Holds the token that lets one run code in the trainer's pods, so no other pod gets it."""


class Hello(Message):
    """Worker to leader, on connecting."""

    name: str
    attempt: int
    url: str
    """Where it starts processes for the leader."""


class Welcome(Message):
    """Leader to worker. A worker of another attempt gets no more than `attempt`."""

    attempt: int
    head: str | None = None
    """The address of Ray's head."""
    ranks: int = 0
    """How many run in each pod."""
