"""What older releases left in a cache's prepared images."""

from uwfmil.core.files import Json


def dicom_header_was_checked(facts: Json) -> bool:
    """The first release kept DICOM files of other modalities, and did not note burned-in text."""
    return "burned_in" in facts
