"""The MQTT topics of a fleet. Users' broker ACLs name them, so they must not change.

    scaffolding/FLEET/members/MEMBER          a member's announcement, or an empty payload when it has gone
    scaffolding/FLEET/clients/CLIENT          a client's greeting, or an empty payload when it has gone
    scaffolding/FLEET/tasks/MEMBER/CLIENT     RPC frames from a client to a member
    scaffolding/FLEET/results/CLIENT/MEMBER   RPC frames from a member to a client

The last level of a topic is always the publisher's id.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topics:
    """The topic prefixes of one side. It publishes under the first two, and subscribes under the last two."""

    presence: str
    outbox: str
    peer_presence: str
    inbox: str


def member_topics(fleet: str) -> Topics:
    return Topics(*(f"scaffolding/{fleet}/{level}" for level in ("members", "results", "clients", "tasks")))


def client_topics(fleet: str) -> Topics:
    return Topics(*(f"scaffolding/{fleet}/{level}" for level in ("clients", "tasks", "members", "results")))
