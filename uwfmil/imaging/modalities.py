"""Tells from a DICOM header that an image is no colour or grey photograph (PS3.3, C.8.17.1 to C.8.17.3)."""

import re
from typing import Any

PHOTOGRAPHS = ("OP", "XC", "OT", "SC", "GM", "")  # values of Modality
TOMOGRAPHY = tuple(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("77.1.5.4", "77.1.5.7", "77.1.5.8", "81.1"))
WORDS = {
    "autofluorescence": re.compile(r"\b(\w*FAF\w*|(B|G|SW|NIR|IR|UW)?AF(GREEN|BLUE)?|AUTO ?FLUO\w*)\b"),
    "angiography": re.compile(r"\b((F|IV|UW|UWF)?FA|FAG|\w*ICG\w*|FLUO\w*|INDOCYANINE|ANGIO\w*)\b"),
    "red-free": re.compile(r"\b(RED ?FREE|RF)\b"),
}
# A colour photograph from a combined device can have these in its description.
GREY_WORDS = {"OCT": re.compile(r"\b((SD|SS)?OCTA?|B ?SCAN)\b"), "infrared": re.compile(r"\b(N?IR|INFRA ?RED)\b")}
_BANDS = re.compile(r"\b(RED|GREEN|BLUE|INFRARED|ULTRAVIOLET)\b")
_LIGHTS = ("ChannelDescription", "LightPathFilterTypeStack", "ImagePathFilterTypeStack")


def _words(dataset: Any, *keywords: str) -> str:
    text = " ".join(str(dataset.get(keyword) or "") for keyword in keywords).upper()
    return re.sub(r"OPTOMAP(PLUS)?|[^A-Z]", " ", text)


def other_modality(dataset: Any) -> str | None:
    """In our own words, since a header's can name the patient."""
    kind = str(dataset.get("Modality") or "").upper()
    if kind.startswith("OPT") or dataset.get("SOPClassUID") in TOMOGRAPHY:
        return "OCT"
    if kind not in PHOTOGRAPHS:
        return "not a photograph"
    is_grey = dataset.get("SamplesPerPixel", 1) == 1
    words = _words(dataset, "SeriesDescription", "ImageType", "ProtocolName")
    for name, pattern in (WORDS | GREY_WORDS if is_grey else WORDS).items():
        if pattern.search(words):
            return name
    agent = _words(dataset, "ContrastBolusAgent").split()
    if dataset.get("ContrastBolusAgentSequence") or agent not in ([], ["NONE"], ["NO"]):
        return "angiography"
    return "one band of light" if is_grey and _is_one_band(dataset) else None


def _is_one_band(dataset: Any) -> bool:
    """By the fourth value of ImageType, or by the light or filters that it was taken with."""
    codes = [item for name in _LIGHTS for item in dataset.get(f"{name}CodeSequence") or ()]
    said = [*list(dataset.get("ImageType") or ())[3:4], *(item.get("CodeMeaning", "") for item in codes)]
    return any(_BANDS.search(str(text).upper()) for text in said)
