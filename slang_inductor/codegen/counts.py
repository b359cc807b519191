"""Rounds counts to those that a schedule can have."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def row_threads(least: int, subgroup: int) -> int:
    """The fewest threads that can share a row: a power of two, or whole subgroups."""
    return min(power_above(least), ceil_div(least, subgroup) * subgroup)
