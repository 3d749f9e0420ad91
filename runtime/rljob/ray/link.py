"""What the leader and its workers agree on."""

import hmac

JOIN = "/v1/workers"
"""A WebSocket on the leader. A worker is in the group for as long as it holds this open."""
LEAVING = "leaving"
HEARTBEAT_SECONDS = 20
"""The silence after which either side pings. It gives up after half as much again."""


def ray_token(token: str, attempt: int) -> str:
    """Derive Ray's token for an attempt, so that Ray too refuses a node of another."""
    return hmac.new(token.encode(), f"ray {attempt}".encode(), "sha256").hexdigest()
