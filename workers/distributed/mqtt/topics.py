"""Who writes where. A topic's last level is always its writer's id.

scaffolding/FLEET/members/MEMBER          a member's announcement; empty when it has gone
scaffolding/FLEET/clients/CLIENT          a client's greeting; empty when it has gone
scaffolding/FLEET/tasks/MEMBER/CLIENT     from a client to a member
scaffolding/FLEET/results/CLIENT/MEMBER   from a member to a client
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topics:
    """One side's view: the prefixes that it writes under, and those that it reads."""

    presence: str
    outbox: str
    others: str
    inbox: str


def of_member(fleet: str) -> Topics:
    return Topics(*(f"scaffolding/{fleet}/{level}" for level in ("members", "results", "clients", "tasks")))


def of_client(fleet: str) -> Topics:
    return Topics(*(f"scaffolding/{fleet}/{level}" for level in ("clients", "tasks", "members", "results")))
