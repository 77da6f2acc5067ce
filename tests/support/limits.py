"""The ways in which servers limit requests. Each is a function of the time, which says whether to accept a request."""

from collections import deque


def token_bucket(rate, burst):
    tokens, last = burst, 0.0

    def accepts(now):
        nonlocal tokens, last
        tokens, last = min(burst, tokens + (now - last) * rate), now
        accepted = tokens >= 1
        tokens -= accepted
        return accepted

    return accepts


def sliding_window(rate, seconds=1):
    accepted = deque()

    def accepts(now):
        while accepted and accepted[0] <= now - seconds:
            accepted.popleft()
        if room := len(accepted) < rate * seconds:
            accepted.append(now)
        return room

    return accepts


def fixed_window(rate, seconds=1):
    window, count = None, 0

    def accepts(now):
        nonlocal window, count
        count = count + 1 if window == now // seconds else 1
        window = now // seconds
        return count <= rate * seconds

    return accepts
