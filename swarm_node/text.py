"""Text and figures for people."""

from pydantic import ByteSize, TypeAdapter, ValidationError

from swarm_node.errors import UserError


def printable(text: str, limit: int = 2000) -> str:
    """Text from a stranger, with no control character left that a terminal or a log would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])


def short(peer: str) -> str:
    """Peer ids all start alike, so the end names them."""
    return peer[-8:]


def size_text(size: float) -> str:
    return ByteSize(int(size)).human_readable(decimal=True, separator=" ")


def parse_size(text: str, flag: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text.replace("_", "")))
    except ValidationError:
        size = 0
    if size <= 0 or not text.strip()[-1:].isalpha():
        raise UserError(f"{flag} {printable(text)!r} is not a size. Give a number and a unit, such as 8GB or 500MB.")
    return size
