"""Checks that both instruments make of their options."""

from numbers import Integral

from jaxglm.errors import InputError


def check_count(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{option}={value!r} must be a whole number, 1 or more.")
