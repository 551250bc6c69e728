"""What compressed pixels say of themselves, in the header of a JPEG, JPEG-LS or JPEG 2000 stream."""

import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

Codec = Literal["jpeg", "lossless jpeg", "jpeg-ls", "jpeg 2000"]
Colours = Literal["rgb", "ycbcr"]

# The second byte of a marker. JPEG is ITU-T T.81, JPEG-LS T.87 and JPEG 2000 T.800.
FRAME_HEADERS: dict[int, Codec] = {0xC0: "jpeg", 0xC1: "jpeg", 0xC2: "jpeg", 0xC3: "lossless jpeg", 0xF7: "jpeg-ls"}
JFIF = 0xE0
ADOBE = 0xEE
START_OF_SCAN = 0xDA
IMAGE_SIZE = 0x51
CODING_STYLE = 0x52
START_OF_TILE = 0x90

JPEG_START = b"\xff\xd8"
JPEG_2000_START = b"\xff\x4f\xff\x51"
JP2_BOX = b"\0\0\0\x0cjP  "


class StreamHeader(NamedTuple):
    """The layout of one compressed frame."""

    codec: Codec
    width: int
    height: int
    channels: int
    bits: int
    colours: Colours | None  # of the decoder's output; None where the stream does not say
    adobe_ycbcr: bool = False  # decoders differ on whether they turn this into RGB


def read_header(stream: bytes) -> StreamHeader | None:
    """None for another kind of stream, or a damaged one."""
    try:
        if stream.startswith(JPEG_START):
            return _jpeg_header(stream)
        if stream.startswith((JPEG_2000_START, JP2_BOX)):
            return _jpeg_2000_header(stream[stream.index(JPEG_2000_START) :])
    except (struct.error, IndexError, KeyError, ValueError):
        return None
    return None


def _segments(stream: bytes, last_marker: int) -> Iterator[tuple[int, bytes]]:
    """Each marker after the first, with its content."""
    offset = 2
    while stream[offset] == 0xFF:
        marker = stream[offset + 1]
        if marker == last_marker:
            return
        if marker == 0xFF:  # padding
            offset += 1
            continue
        (length,) = struct.unpack_from(">H", stream, offset + 2)
        yield marker, stream[offset + 4 : offset + 2 + length]
        offset += 2 + length


def _jpeg_header(stream: bytes) -> StreamHeader | None:
    has_jfif = False
    adobe_transform = None
    codec = None
    frame = b""
    for marker, content in _segments(stream, START_OF_SCAN):
        if marker == JFIF and content.startswith(b"JFIF"):
            has_jfif = True
        elif marker == ADOBE and content.startswith(b"Adobe"):
            adobe_transform = content[11]
        elif marker in FRAME_HEADERS:
            codec = FRAME_HEADERS[marker]
            frame = content
    if codec is None:
        return None

    bits, height, width, channels = struct.unpack_from(">BHHB", frame)
    channel_names = frame[6::3]
    is_subsampled = len(set(frame[7::3])) > 1
    colours: Colours | None = None
    if channel_names.upper() == b"RGB":
        colours = "rgb"
    elif has_jfif or adobe_transform == 1 or is_subsampled:
        colours = "ycbcr"
    elif adobe_transform == 0:
        colours = "rgb"
    adobe_ycbcr = codec == "jpeg" and channels == 3 and adobe_transform == 1
    return StreamHeader(codec, width, height, channels, bits, colours, adobe_ycbcr)


def _jpeg_2000_header(stream: bytes) -> StreamHeader:
    segments = dict(_segments(stream, START_OF_TILE))
    right, bottom, left, top = struct.unpack_from(">4I", segments[IMAGE_SIZE], 2)
    channels, depth = struct.unpack_from(">HB", segments[IMAGE_SIZE], 34)
    bits = (depth & 0x7F) + 1
    has_colour_transform = segments[CODING_STYLE][4]  # which the decoder undoes
    colours: Colours | None = "rgb" if has_colour_transform else None
    return StreamHeader("jpeg 2000", right - left, bottom - top, channels, bits, colours)
