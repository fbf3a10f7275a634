"""Takes base64 and hex off a text, for both the leak scan and the review's scan."""

import binascii
import string
from collections.abc import Callable, Iterator

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Encoding:
    """Each `group` characters of the alphabet spell one byte fewer."""

    def __init__(self, *, alphabet: str, group: int, decode: Callable[[bytes], bytes]) -> None:
        self.foreign = bytes(byte for byte in range(256) if chr(byte) not in alphabet)
        self.group = group
        self.decode = decode


def _decode_unpadded_base64(text: bytes) -> bytes:
    return binascii.a2b_base64(text + b"==")


BASE64 = Encoding(
    alphabet=string.ascii_letters + string.digits + "+/-_", group=4, decode=_decode_unpadded_base64
)
HEX = Encoding(alphabet=string.hexdigits, group=2, decode=binascii.a2b_hex)


class Decoder:
    """Decodes a text at every alignment, since an encoded stretch may start anywhere in it."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._rests: list[bytes] = []

    def feed(self, text: bytes, last: bool) -> Iterator[bytes]:
        """Yield each alignment's next bytes. All but the first begin with a padded group."""
        characters = text.translate(_URL_SAFE, delete=self._encoding.foreign)
        group = self._encoding.group
        if characters and not self._rests:
            self._rests = [b"A" * shift for shift in range(group)]
        for shift, rest in enumerate(self._rests):
            data = rest + characters
            spare = len(data) % group
            end = len(data) if last and spare > 1 else len(data) - spare
            self._rests[shift] = data[end:]
            yield self._encoding.decode(data[:end])
