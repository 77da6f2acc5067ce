from scaffolding.workers.engine.throttle import Rota


def test_everyone_is_due_once_a_round_at_the_given_pace():
    items = list("abcde")
    rota = Rota(lambda: items, seconds_each=1, shortest_round=10)
    assert rota.due(2) == ["a", "b"]
    items.append("f")
    assert [rota.due(now) for now in (2.5, 3, 8, 11, 18)] == [[], ["c"], ["d", "e"], [], list("abcdef")]
