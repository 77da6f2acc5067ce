"""Replicas in other processes: one RPC protocol, carried by Ray or by MQTT."""
