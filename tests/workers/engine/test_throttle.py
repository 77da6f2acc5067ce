"""The pace of progress reports."""

from scaffolding.workers.engine.throttle import ReportThrottle


def test_everyone_is_due_once_a_round_at_the_given_pace():
    items = list("abcde")
    throttle = ReportThrottle(lambda: items, seconds_each=1, shortest_round=10)
    assert throttle.due(2) == ["a", "b"]
    items.append("f")
    assert [throttle.due(now) for now in (2.5, 3, 8, 11, 18)] == [[], ["c"], ["d", "e"], [], list("abcdef")]
