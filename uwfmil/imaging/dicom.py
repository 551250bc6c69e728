"""DICOM pixels. Nothing else leaves a header: it holds patient details."""

import io
import logging
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, get_decoder

from uwfmil.core.errors import InputError, install_command
from uwfmil.imaging.codestream import Codec, StreamHeader, read_header
from uwfmil.imaging.modalities import other_instrument, other_modality
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.samples import check_size, depth_in_use, from_samples
from uwfmil.imaging.settings import Decoding

# pydicom quotes the values that it finds malformed, names included.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
warnings.filterwarnings("ignore", module=r"pydicom(\..*)?")
logging.getLogger("pydicom").disabled = True

# The transfer syntaxes that can hold each kind of stream. A file that names another is given the first.
SYNTAXES: dict[Codec, list[uid.UID]] = {
    "jpeg": [uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit],
    "lossless jpeg": [uid.JPEGLossless, uid.JPEGLosslessSV1],
    "jpeg-ls": [uid.JPEGLSNearLossless, uid.JPEGLSLossless],
    "jpeg 2000": [uid.JPEG2000, *uid.JPEG2000TransferSyntaxes],
}
GREY = ("MONOCHROME2", "MONOCHROME1", "PALETTE COLOR")  # values of PhotometricInterpretation with one sample
YCBCR = ("YBR_FULL", "YBR_FULL_422")


def read_dicom(path: Path, settings: Decoding) -> tuple[Image.Image, bool]:
    """The picture, and whether the header says that details of the patient are burned into it."""
    dataset = _open(path)
    if "PixelData" not in dataset:
        raise Rejected(Why.UNREADABLE, "a DICOM file with no image, or a truncated one")
    if not settings.all_modalities:
        modality = other_modality(dataset) or other_instrument(dataset)
        if modality:
            raise Rejected(Why.SET_ASIDE, modality, "set all_modalities to keep it")
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise Rejected(Why.UNSUPPORTED, "a DICOM file of several frames", "export one image a file")
    burned_in = str(dataset.get("BurnedInAnnotation") or "").strip().upper() == "YES"
    return _picture(dataset, settings), burned_in


def needs_corrections(path: Path) -> bool:
    """Whether its tags mislead about its pixels, or it is from another instrument."""
    with suppress(Exception):  # a damaged one is rejected when it is decoded
        dataset = _open(path)
        if other_instrument(dataset) or _colour_corrections(dataset):
            return True
        header = read_header(_compressed_frame(dataset))
        return header is not None and (header.adobe_ycbcr or bool(_tag_corrections(dataset, header)))
    return False


def _open(path: Path) -> pydicom.Dataset:
    dataset = pydicom.dcmread(path, defer_size="1 MB", force=True)  # older exports have no preamble
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return dataset


def _picture(dataset: pydicom.Dataset, settings: Decoding) -> Image.Image:
    frame = _compressed_frame(dataset)
    header = read_header(frame)
    if header:
        for keyword, value in _tag_corrections(dataset, header).items():
            setattr(dataset, keyword, value)
        if dataset.file_meta.TransferSyntaxUID not in SYNTAXES[header.codec]:
            dataset.file_meta.TransferSyntaxUID = SYNTAXES[header.codec][0]
    for keyword, value in _colour_corrections(dataset).items():
        setattr(dataset, keyword, value)
    check_size(dataset.Columns, dataset.Rows)
    if header and header.adobe_ycbcr:  # through pydicom, Pillow's RGB would be converted a second time
        return Image.open(io.BytesIO(frame), formats=["JPEG"]).convert("RGB")

    _require_decoder(dataset.file_meta.TransferSyntaxUID)
    samples = dataset.pixel_array  # YCbCr arrives as RGB, whatever the tag goes on saying
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = apply_color_lut(samples, dataset)
        return from_samples(samples, np.iinfo(samples.dtype).bits)
    bits = dataset.BitsStored
    if bits == 16:
        bits = depth_in_use(samples, settings)
    return from_samples(samples, bits, invert=dataset.PhotometricInterpretation == "MONOCHROME1")


def _compressed_frame(dataset: pydicom.Dataset) -> bytes:
    """Empty where the pixels are not compressed."""
    if dataset.file_meta.TransferSyntaxUID in uid.UncompressedTransferSyntaxes:
        return b""
    return get_frame(dataset.PixelData, 0, number_of_frames=1)


def _colour_corrections(dataset: pydicom.Dataset) -> dict[str, Any]:
    """For tags that cannot be true of three samples a pixel, compressed or not."""
    corrections: dict[str, Any] = {}
    if dataset.get("SamplesPerPixel") == 3:
        if dataset.get("PlanarConfiguration") is None:
            corrections["PlanarConfiguration"] = 0
        if dataset.get("PhotometricInterpretation") == "MONOCHROME1":  # which would give the negative
            corrections["PhotometricInterpretation"] = "RGB"
    return corrections


def _tag_corrections(dataset: pydicom.Dataset, header: StreamHeader) -> dict[str, Any]:
    """The tags that disagree with the compressed stream, with the stream's values. It wins (PS3.5, 8.2)."""
    wanted: dict[str, Any] = {
        "Columns": header.width,
        "Rows": header.height or dataset.Rows,  # a JPEG may give its height only at its end
        "SamplesPerPixel": header.channels,
        "PhotometricInterpretation": _photometric(dataset.get("PhotometricInterpretation"), header),
    }
    if header.channels > 1:
        wanted["PlanarConfiguration"] = 0  # every decoder gives whole pixels
    if header.codec == "jpeg":
        wanted["PixelRepresentation"] = 0  # unsigned

    # A lossless stream is often deeper or shallower than its samples, so there the tag holds while it can be true.
    bytes_differ = (header.bits > 8) != (dataset.get("BitsAllocated", 0) > 8)
    claims_all_16 = dataset.get("BitsStored") == 16
    if header.codec == "jpeg" or bytes_differ or claims_all_16:
        wanted["BitsStored"] = header.bits
        wanted["BitsAllocated"] = 16 if header.bits > 8 else 8
    return {name: value for name, value in wanted.items() if dataset.get(name) != value}


def _photometric(tagged: str | None, header: StreamHeader) -> str | None:
    """The PhotometricInterpretation under which the stream decodes rightly: the tagged one, where that will do."""
    if header.channels == 1:
        allowed: tuple[str, ...] = GREY
    elif header.codec == "jpeg 2000":
        allowed = ("RGB", "YBR_RCT", "YBR_ICT")
        if header.colours is None:
            allowed += YCBCR
    elif header.colours == "rgb":
        allowed = ("RGB",)
    elif header.colours == "ycbcr":
        allowed = YCBCR
    elif header.codec == "jpeg":
        allowed = (*YCBCR, "RGB")
    else:
        allowed = ("RGB", *YCBCR)
    if tagged in allowed:
        return tagged
    return allowed[0]


def _require_decoder(syntax: uid.UID) -> None:
    try:
        is_available = get_decoder(syntax).is_available
    except NotImplementedError:
        raise Rejected(Why.UNSUPPORTED, "a DICOM transfer syntax that pydicom cannot decode") from None
    if not is_available:
        raise InputError(
            f"DICOM files compressed as {syntax.name} need a decoder that is not installed; "
            f"install it with `{install_command('dicom')}`."
        )
