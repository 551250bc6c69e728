"""Tells from a DICOM header that an image is no colour or grey photograph of the fundus (PS3.3, C.8.17.1 to C.8.17.3).

Each answer is in our own words, since a header's can name the patient.
"""

import re
from typing import Any

PHOTOGRAPHS = ("OP", "XC", "OT", "SC", "GM", "")  # values of Modality
TOMOGRAPHY_CLASSES = tuple(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("77.1.5.4", "77.1.5.7", "77.1.5.8", "81.1"))

DESCRIPTIONS = ("SeriesDescription", "ImageType", "ProtocolName")
MODALITY_WORDS = {
    "autofluorescence": re.compile(r"\b(\w*FAF\w*|(B|G|SW|NIR|IR|UW)?AF(GREEN|BLUE)?|AUTO ?FLUO\w*)\b"),
    "angiography": re.compile(r"\b((F|IV|UW|UWF)?FA|FAG|\w*ICG\w*|FLUO\w*|INDOCYANINE|ANGIO\w*)\b"),
    "red-free": re.compile(r"\b(RED ?FREE|RF)\b"),
}
# These count for grey images alone: a colour photograph from a combined device can have them in its description.
GREY_MODALITY_WORDS = {
    "OCT": re.compile(r"\b((SD|SS)?OCTA?|B ?SCAN)\b"),
    "infrared": re.compile(r"\b(N?IR|INFRA ?RED)\b"),
}
BAND_WORDS = re.compile(r"\b(RED|GREEN|BLUE|INFRARED|ULTRAVIOLET)\b")
LIGHT_SEQUENCES = (
    "ChannelDescriptionCodeSequence",
    "LightPathFilterTypeStackCodeSequence",
    "ImagePathFilterTypeStackCodeSequence",
)

# Instruments of PS3.16's CID 4202 and 4210 that do not photograph the fundus: today's code, the retired one, and words.
# An OCT scanner is not among them, since many have a fundus camera built in.
OTHER_INSTRUMENTS = {
    "slit lamp": (("397247004", "A-2B201"), r"SLIT ?LAMP|BIOMICROSCOP|SPALTLAMPE"),
    "external camera": (("409903006", "R-1021B"), r"EXTERNAL CAMERA"),
    "specular microscope": (("409899004", "R-1021C"), r"SPECULAR"),
    "operating microscope": (("102321001", "A-2B210"), r"(OPERATING|SURGICAL) MICROSCOPE"),
    "endoscope": (("409902001", "R-1021F"), r"ENDOSCOP"),
    "keratoscope": (("397522002", "A-00FCA"), r"KERATOSCOP|KERATOGRAPH"),
    "pupillograph": (("420827006", "A-00FF4"), r"PUPILLOGRAPH"),
    "corneal imager": (("111626", "111945", "111946", "111947"), r"SCHEIMPFLUG|CORNEAL TO[MP]OGRAPH|CORNEAL CONFOCAL"),
    "gonioscope": ((), r"GONIOSCOP"),
    "dermoscope": ((), r"DERM(AT)?OSCOP"),
}
INSTRUMENT_CLASSES = {"1.2.840.10008.5.1.4.1.1.77.1.1": "endoscope", "1.2.840.10008.5.1.4.1.1.77.1.7": "dermoscope"}
# From CID 4209: anterior chamber, ciliary body, conjunctiva, cornea, eyelids, iris, lens, sclera and lacrimal organs.
FRONT_OF_EYE_CODES = {
    *("31636006", "29534007", "29445007", "28726007", "80243003", "62736007", "38934000"),
    *("41296002", "78076003", "18619003", "43045000", "13561001", "3954005"),
    *("T-AA050", "T-AA400", "T-AA860", "T-AA200", "T-AA810", "T-AA830", "T-AA820"),
    *("T-AA500", "T-AA700", "T-AA110", "T-AA862", "T-AA910", "T-AA940"),
}
FRONT_OF_EYE_PARTS = re.compile(r"ANTERIOR|CILIARY|CONJUNCTIVA|CORNEA|EYELID|\bIRIS\b|\bLENS\b|SCLERA|LACRIMAL")
FRONT_OF_EYE_DESCRIPTIONS = re.compile(
    r"\bANT(ERIOR)? ?(SEG|EYE|CHAMBER)|\bEXTERNAL (EYE|PHOTO|IMAGE)|\bGONIO|\bMEIBO"
    r"|^(EXTERNAL|ANTERIOR|CORNEA|IRIS|EYELIDS?|CONJUNCTIVA)( +(OD|OS|L|R|LEFT|RIGHT|PHOTO\w*))*$"
)
FUNDUS_WORDS = re.compile(r"FUNDUS|RETINA|MACULA|FOVEA|POSTERIOR")


def other_modality(dataset: Any) -> str | None:
    """What the image is, if it is no photograph in white light."""
    modality = str(dataset.get("Modality") or "").upper()
    if modality.startswith("OPT") or dataset.get("SOPClassUID") in TOMOGRAPHY_CLASSES:
        return "OCT"
    if modality not in PHOTOGRAPHS:
        return "not a photograph"

    is_grey = dataset.get("SamplesPerPixel", 1) == 1
    patterns = dict(MODALITY_WORDS)
    if is_grey:
        patterns |= GREY_MODALITY_WORDS
    description = _words(*(dataset.get(keyword) for keyword in DESCRIPTIONS))
    for name, pattern in patterns.items():
        if pattern.search(description):
            return name

    agent = _words(dataset.get("ContrastBolusAgent")).strip()
    if dataset.get("ContrastBolusAgentSequence") or agent not in ("", "NONE", "NO"):
        return "angiography"
    if is_grey and _is_one_band(dataset):
        return "one band of light"
    return None


def other_instrument(dataset: Any) -> str | None:
    """What took the image or what it shows, if it is a photograph of something other than the fundus."""
    if dataset.get("SOPClassUID") in INSTRUMENT_CLASSES:
        return INSTRUMENT_CLASSES[dataset.SOPClassUID]
    devices = dataset.get("AcquisitionDeviceTypeCodeSequence") or ()
    device_codes = {str(item.get("CodeValue")) for item in devices}
    device_words = _words(*(item.get("CodeMeaning") for item in devices))
    # A description that also names the fundus, as "Fundus and anterior segment" does, is of a whole visit.
    descriptions = [_words(dataset.get(keyword)).strip() for keyword in DESCRIPTIONS]
    model = _words(dataset.get("ManufacturerModelName"))
    if not devices and not FUNDUS_WORDS.search(" ".join([model, *descriptions])):
        device_words = model
    descriptions = [text for text in descriptions if not FUNDUS_WORDS.search(text)]

    for name, (codes, pattern) in OTHER_INSTRUMENTS.items():
        is_named = any(re.search(pattern, text) for text in (device_words, *descriptions))
        if is_named or device_codes.intersection(codes):
            return name

    regions = dataset.get("AnatomicRegionSequence") or ()
    region_codes = {str(item.get("CodeValue")) for item in regions}
    region_words = _words(dataset.get("BodyPartExamined"), *(item.get("CodeMeaning") for item in regions))
    if region_codes & FRONT_OF_EYE_CODES or FRONT_OF_EYE_PARTS.search(region_words):
        return "the front of the eye"
    if any(FRONT_OF_EYE_DESCRIPTIONS.search(text) for text in descriptions):
        return "the front of the eye"
    return None


def _words(*values: object) -> str:
    """In capitals, with a space for all but letters. Optos joins its brand to the modality, as in OPTOMAPFA."""
    text = " ".join(str(value or "") for value in values).upper()
    return re.sub(r"OPTOMAP(PLUS)?|[^A-Z]", " ", text)


def _is_one_band(dataset: Any) -> bool:
    """By the fourth value of ImageType, or by the light or filters that it was taken with."""
    texts = list(dataset.get("ImageType") or ())[3:4]
    for keyword in LIGHT_SEQUENCES:
        texts += [item.get("CodeMeaning", "") for item in dataset.get(keyword) or ()]
    return any(BAND_WORDS.search(str(text).upper()) for text in texts)
