import pytest

from scaffolding.answers import equivalent
from scaffolding.answers.math.stated_unit import with_unit
from scaffolding.answers.math.units import unit_of


@pytest.mark.parametrize(
    "words",
    ["has a remainder", "miss the bus", "camps", "damp towels", "TVs", "TV sets", "second graders", "in all", "A lot"],
)
def test_english_words_are_not_units(words):
    assert unit_of(words) == ""
    assert with_unit("49", f"So 49 {words}.") == "49"


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("60 miles an hour", "60 mph", True),
        ("60 kilometres each hour", "60 km/h", True),
        ("5 miles a day", "5 miles", True),
        ("5 litres every minute", "5 L/min", True),
        ("5 metres a second", "5 m/s", True),
        ("5 metres each", "5 m", True),
        ("30 miles per gallon", "30 mpg", True),
        ("9 meters per second squared", "9 m/s/s", True),
        ("60 miles an hour", "60 km/h", False),
        ("60 miles an hour", "60 miles per day", False),
        ("60 mph", "60 miles", False),
        ("2 hectares", "2 acres", False),
        ("1 second", "1 minute", False),
        ("5 amps", "5 volts", False),
    ],
)
def test_compound_units_in_words(a, b, same):
    assert equivalent(a, b) == same
