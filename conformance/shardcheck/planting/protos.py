"""A module's text leaves out two fields of its proto, and jaxlib has no way to set them."""

from collections.abc import Iterator

_OUTPUT_SHARDING, _PARAMETER_SHARDINGS = 12, 14
_LENGTH_DELIMITED = 2


def _varint(proto: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    end = next(place for place in range(start, len(proto)) if proto[place] < 128) + 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(proto[start:end])), end


def _fields(proto: bytes) -> Iterator[tuple[int, bytes]]:
    """`HloModuleProto` has only varints and fields with a length."""
    start = 0
    while start < len(proto):
        key, after_key = _varint(proto, start)
        length, end = _varint(proto, after_key)
        if key & 7 == _LENGTH_DELIMITED:
            end += length
        yield key >> 3, proto[start:end]
        start = end


def sharding_fields(proto: bytes) -> bytes:
    """Appended to another module's proto, these bytes give it this module's shardings."""
    wanted = (_OUTPUT_SHARDING, _PARAMETER_SHARDINGS)
    return b"".join(content for number, content in _fields(proto) if number in wanted)
