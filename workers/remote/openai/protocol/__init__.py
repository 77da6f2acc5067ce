"""What crosses the wire: the bodies of requests, and how responses and refusals are read."""
