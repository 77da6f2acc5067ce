"""Replicas of a worker in other processes. `rpc` is the protocol, and `ray` and `mqtt` are its two transports."""
