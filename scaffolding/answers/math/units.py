"""Units of measurement and currencies, which are recognised in their usual spellings but never converted."""

import re

# The first spelling names the unit. Symbols are case-sensitive, and words may take a plural "s". A pound is a mass or a
# currency, and ¥ a yen or a yuan, so those share a name.
_SPELLINGS = """
    m meter metre 米 | in inch inches | ft foot feet | yd yard | mi mile | acre | ha hectare
    g gram gramme 克 | lb lbs pound GBP £ | oz ounce | ton tonne 吨
    kg kilo 千克 公斤 | km 千米 公里 | cm 厘米 | mm 毫米
    L l liter litre 升 | mL ml 毫升 | gal gallon | qt quart | pint | cup | tbsp tablespoon | tsp teaspoon
    s sec second 秒 | min minute 分钟 | h hr hour 小时 | day 天 | week 周 | month | yr year 年
    decade | century centuries
    ° deg degree 度 | C celsius centigrade | F fahrenheit | K kelvin | rad radian
    N newton | J joule | W watt | V volt | A amp ampere | Ω ohm Omega | Hz hertz | Pa pascal | eV | cal calorie
    mol mole | atm | dB decibel | B byte | bit | kB KB
    $ dollar USD | ¢ cent | € euro EUR | ¥ yen yuan 元 | ₹ rupee INR Rs
"""
_PREFIXES = {"nano": "n", "micro": "μ", "milli": "m", "centi": "c", "deci": "d", "kilo": "k", "mega": "M", "giga": "G"}
_PREFIXED = ("m", "g", "L", "s", "N", "J", "W", "V", "A", "Hz", "Pa", "eV", "cal", "B")
_CURRENCIES = ("$", "¢", "€", "¥", "₹")
_TEMPERATURES = ("C", "F", "K")

# These would otherwise be read as a unit with a prefix, or as a plural.
_WORDS = ("camp", "damp", "Tamp", "TV", "TA", "Ms", "has", "ins")
_NAMES = {spelling: unit.split()[0] for unit in re.split(r"[|\n]", _SPELLINGS) for spelling in unit.split()}
_NAMES |= {
    (word if len(spelling) > 3 else symbol) + spelling: symbol + name
    for spelling, name in _NAMES.items()
    if name in _PREFIXED
    for word, symbol in (_PREFIXES | {"tera": "T"}).items()
    if symbol + spelling not in _NAMES and symbol + spelling not in _WORDS
}
_ABBREVIATIONS = {
    "mph": "mi/h",
    "kph": "km/h",
    "kmph": "km/h",
    "kmh": "km/h",
    "mpg": "mi/gal",
    "cc": "cm^3",
    "Wh": "W h",
    "kWh": "kW h",
}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}

_EACH = ("a", "an", "each", "every")
# These units are also a preposition, an article and an ordinal, which they are taken to be before another word.
_ALSO_WORDS = ("in", "A", "second")
_ANOTHER_WORD = re.compile(r" (?!per|sq|cu)[a-z]{2}| a\b")

_TOKEN = re.compile(r"\^\{?(-?\d)|[^\W\d_]+|[/°]")
# A dollar sign that is not escaped is a currency only if no second one closes a formula.
_CURRENCY = re.compile(r"[¢€£¥₹]|\\\$|^[^$]*+\$(?![^$]*+\$)|\b(?:USD|EUR|GBP|INR|Rs)\b")


def currency_of(answer: str) -> str:
    """The name of the currency whose symbol or code `answer` holds, or ""."""
    found = _CURRENCY.search(answer)
    return "" if not found else "$" if found[0].endswith("$") else _NAMES[found[0]]


def unit_of(words: str) -> str:
    """One name for all spellings of the unit that `words` begin with. It is "" for a thing counted, such as apples.

    "5 miles a day" may be a speed or a day's distance, so it gets both names, with a bar between them.
    """
    without_rate = ""
    powers: list[tuple[str, int]] = []
    sign, power = 1, 1
    for token in _TOKEN.finditer(re.sub(r"[A-Za-z]+", lambda word: _ABBREVIATIONS.get(word[0], word[0]), words)):
        word = token[0].lower()
        if word in ("/", "per"):
            sign = -1
        elif powers and token[0] in _EACH and sign == 1:
            sign, without_rate = -1, _joined(powers)
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif powers and (token[1] or word in _POWER_AFTER):
            powers[-1] = powers[-1][0], powers[-1][1] * int(token[1] or _POWER_AFTER[word])
        elif name := _NAMES.get(token[0]) or _name_of_word(word):
            before_word = _ANOTHER_WORD.match(token.string, token.end())
            if (word == "in" and powers) or (token[0] in _ALSO_WORDS and before_word and not powers):
                break  # As in "5 in total" and "12 second graders".
            if name in _CURRENCIES:  # A price is often written without its rate, so "$9" equals "9 dollars per hour".
                return name
            if name in _TEMPERATURES and powers == [("°", 1)]:
                powers.clear()
            powers.append((name, sign * power))
            power = 1
        else:
            break
    unit = _joined(powers)
    return f"{unit}|{without_rate}" if without_rate not in ("", unit) else unit


def _name_of_word(word: str) -> str | None:
    if len(word) < 3 or word in _WORDS:
        return None
    return _NAMES.get(word) or _NAMES.get(word.removesuffix("s"))


def _joined(powers: list[tuple[str, int]]) -> str:
    total = {name: sum(power for other, power in powers if other == name) for name, _ in powers}
    return " ".join(name if power == 1 else f"{name}^{power}" for name, power in sorted(total.items()))


def _readings(unit: str) -> set[str]:
    """Degrees may be an angle, or a temperature on any scale."""
    return {unit, *_TEMPERATURES} if unit == "°" else set(unit.split("|"))


def vagueness(unit: str) -> int:
    """2 for no unit, 1 for one that can be read in several ways, and 0 for all others."""
    return 2 if not unit else int(len(_readings(unit)) > 1)


def compatible(a: str, b: str) -> bool:
    """Whether one number with each of these units may be the same quantity."""
    return a == b or not a or not b or not _readings(a).isdisjoint(_readings(b))
