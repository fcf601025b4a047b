"""The kinds of value that an option takes, and how it is read from a flag, keyword or variable."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from ibsync.errors import InputError


@dataclass(frozen=True)
class Values:
    """The values that an option takes."""

    metavar: str
    expected: str = ""  # In words, for an error.
    parse: Callable[[str], Any] = str  # Raises ValueError.


def choice(literal: object, aliases: Mapping[str, str] | None = None) -> Values:
    """Take the words of a `Literal` type, in any case. `aliases` says what others stand for."""
    shown = get_args(literal)
    known = {word: word for word in shown} | dict(aliases or {})

    def parse(text: str) -> str:
        if text.lower() not in known:
            raise ValueError
        return str(known[text.lower()])

    return Values("|".join(shown), f"{', '.join(shown[:-1])} or {shown[-1]}", parse)


def whole(lowest: int, highest: int) -> Values:
    """Take a whole number in this range, decimal or hexadecimal."""

    def parse(text: str) -> int:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
        if not lowest <= value <= highest:
            raise ValueError
        return value

    return Values("N", f"a whole number from {lowest} to {highest}", parse)


def seconds(lowest: float) -> Values:
    """Take a finite number of seconds."""

    def parse(text: str) -> float:
        if not lowest <= float(text) < math.inf:
            raise ValueError
        return float(text)

    return Values("S", f"a number of seconds, at least {lowest:g}", parse)


@dataclass(frozen=True)
class Option:
    """A setting that is a flag, a keyword and an IBSYNC_* variable at once."""

    name: str
    values: Values
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"IBSYNC_{self.name.upper()}"

    def read(self, value: object, source: str) -> Any:
        """Parse a value, or raise an `InputError` that names its source."""
        try:
            return self.values.parse(str(value).strip())
        except ValueError:
            expected = self.values.expected
            raise InputError(f"{source} is {value!r}; it must be {expected}.") from None


def options_of(*classes: Any) -> dict[str, Option]:
    """Return the options of these dataclasses by name, with timeouts last.

    An option is a field of the form `name: Annotated[type, values, help] = default`.
    """
    fields = (each for owner in classes for each in dataclasses.fields(owner))
    options = {}
    for each in sorted(fields, key=lambda each: each.name.endswith("_timeout")):
        if get_origin(each.type) is Annotated:
            _, values, help = get_args(each.type)
            default = f"{each.default:g}" if isinstance(each.default, float) else each.default
            help += "" if default is None else f" (default {default})"
            options[each.name] = Option(each.name, values, help)
    return options


def read_options(
    options: Iterable[Option], given: Mapping[str, object], *, as_flags: bool
) -> dict[str, Any]:
    """Check the options that were given, and fill the rest in from the environment."""
    values = {}
    for each in options:
        if given.get(each.name) is not None:
            values[each.name] = each.read(given[each.name], each.flag if as_flags else each.name)
        elif os.environ.get(each.variable, "").strip():
            values[each.name] = each.read(os.environ[each.variable], each.variable)
    return values
