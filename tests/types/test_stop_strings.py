import pytest

from scaffolding.types.stop_strings import find_stop, trailing_stop


@pytest.mark.parametrize(
    ("stops", "seen", "end"),
    [(["abcde", "c"], 0, 3), (["x"], 0, None), ([], 0, None), (["bc"], 2, 3), (["bc"], 3, 8), (["cd"], 4, None)],
)
def test_the_stop_that_ends_first_wins_and_must_end_in_new_text(stops, seen, end):
    assert find_stop("abcdeabc", stops, seen=seen) == end
    assert find_stop(b"abcdeabc", [stop.encode() for stop in stops], seen=seen) == end


def test_of_stops_that_end_together_the_longest_is_named():
    assert (trailing_stop("a\n\n", ["\n", "\n\n", "a"]), trailing_stop("a", ["b"])) == ("\n\n", None)
