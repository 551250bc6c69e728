"""DICOM pixels. Nothing else leaves a header: it holds patient details."""

import logging
import warnings
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom.pixels import apply_color_lut, get_decoder

from uwfmil.core.errors import InputError, install_command
from uwfmil.imaging.modalities import other_modality
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.samples import check_size, depth_in_use, from_samples
from uwfmil.imaging.settings import Decoding

# pydicom quotes the values that it finds malformed, names included.
pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
warnings.filterwarnings("ignore", module=r"pydicom(\..*)?")
logging.getLogger("pydicom").disabled = True


def read_dicom(path: Path, how: Decoding) -> tuple[Image.Image, bool]:
    """Also whether it says that details of the patient are burned into it."""
    dataset = pydicom.dcmread(path, defer_size="1 MB")
    return _picture(dataset, how), str(dataset.get("BurnedInAnnotation") or "").strip().upper() == "YES"


def _picture(dataset: pydicom.Dataset, how: Decoding) -> Image.Image:
    if "PixelData" not in dataset:
        raise Rejected(Why.UNREADABLE, "a DICOM file with no image, or a truncated one")
    if not how.all_modalities and (modality := other_modality(dataset)):
        raise Rejected(Why.SET_ASIDE, modality, "set all_modalities to keep it")
    check_size(dataset.Columns, dataset.Rows)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise Rejected(Why.UNSUPPORTED, "a DICOM file of several frames", "export one image a file")
    _require_decoder(dataset.file_meta.TransferSyntaxUID)
    # YBR arrives as RGB, whatever the tag goes on saying.
    samples, photometric = dataset.pixel_array, dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        samples = apply_color_lut(samples, dataset)
        return from_samples(samples, np.iinfo(samples.dtype).bits)
    bits = depth_in_use(samples, how) if dataset.BitsStored == 16 else dataset.BitsStored
    return from_samples(samples, bits, invert=photometric == "MONOCHROME1")


def _require_decoder(syntax: pydicom.uid.UID) -> None:
    try:
        available = get_decoder(syntax).is_available
    except NotImplementedError:
        raise Rejected(Why.UNSUPPORTED, "a DICOM transfer syntax that pydicom cannot decode") from None
    if not available:
        raise InputError(
            f"DICOM files compressed as {syntax.name} need a decoder that is not installed; "
            f"install it with `{install_command('dicom')}`."
        )
