"""Element types."""

import enum


class DType(enum.Enum):
    """Members are named as in torch. Each value is a kind and a size in bytes."""

    BOOL = ("bool", 1)
    UINT8 = ("unsigned", 1)
    UINT16 = ("unsigned", 2)
    UINT32 = ("unsigned", 4)
    UINT64 = ("unsigned", 8)
    INT8 = ("signed", 1)
    INT16 = ("signed", 2)
    INT32 = ("signed", 4)
    INT64 = ("signed", 8)
    FLOAT16 = ("float", 2)
    BFLOAT16 = ("brain float", 2)
    FLOAT32 = ("float", 4)
    FLOAT64 = ("float", 8)

    def __init__(self, kind: str, itemsize: int) -> None:
        self.itemsize = itemsize
        self.is_float = kind.endswith("float")
        self.is_integer = kind.endswith("signed")
        self.is_unsigned = kind == "unsigned"
        self.is_half = self.is_float and itemsize == 2

    def __repr__(self) -> str:
        return f"DType.{self.name}"

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def computed(self) -> "DType":
        """The type of arithmetic on this one."""
        return DType.FLOAT32 if self.is_half else self

    def wrap(self, number: int) -> int:
        """Reduces an integer to this type's range, as two's complement does."""
        modulus = 1 << 8 * self.itemsize
        lowest = 0 if self.is_unsigned else -modulus // 2
        return (number - lowest) % modulus + lowest


def promote(*dtypes: DType) -> DType:
    """The type in which an op on values of these types is computed."""
    widest = max(dtypes, key=lambda d: (d.is_float, d.is_integer, d.itemsize, not d.is_unsigned))
    if widest is DType.INT8 and DType.UINT8 in dtypes:
        return DType.INT16
    return widest.computed
