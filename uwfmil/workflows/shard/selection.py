"""Which source files stay out of a shard set, and whether a new set would be worse than the one that it replaces."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.core.files import Json
from uwfmil.core.spreadsheet import read_csv
from uwfmil.imaging.reasons import NO_FILE, Reason, Why
from uwfmil.shards.layout import SourceFile
from uwfmil.shards.sources import LEFT_OUT, SOURCE_MAP

LABELLED_IMAGE = str(Reason(Why.EXCLUDED, "an image of a labelled cohort"))
LABELLED_PATIENT = str(Reason(Why.EXCLUDED, "a patient of a labelled cohort"))
DUPLICATE = str(Reason(Why.DUPLICATE, "the same bytes as another file"))


def reasons_to_leave_out(
    sources: Sequence[SourceFile], hashes: Sequence[str], excluded_hashes: set[str], excluded_patients: set[str]
) -> list[str]:
    """For each source, why it stays out, or empty. It needs no decoding. Patients are in lower case."""
    patients = [source.patient.casefold() for source in sources]
    pairs = list(zip(patients, hashes, strict=True))
    # An excluded patient's file is excluded under any other name.
    their_hashes = {sha256 for patient, sha256 in pairs if patient in excluded_patients}
    # An excluded image names its patient here, even where the cohort's table does not.
    named_here = {patient for patient, sha256 in pairs if patient and sha256 in excluded_hashes}

    seen = set()
    reasons = []
    for patient, sha256 in pairs:
        if sha256 in excluded_hashes:
            reasons.append(LABELLED_IMAGE)
        elif sha256 in their_hashes or patient in excluded_patients or patient in named_here:
            reasons.append(LABELLED_PATIENT)
        elif sha256 in seen:
            reasons.append(DUPLICATE)
        else:
            reasons.append("")
            seen.add(sha256)
    return reasons


def blame_copies_of_bad_files(rows: Sequence[Json]) -> None:
    """Gives a bad file's copies its reason. All empty files are alike, and each must count as unusable."""
    faults = {row["sha256"]: row["reason"] for row in rows if _is_fault(row["reason"])}
    for row in rows:
        if row["reason"] == DUPLICATE:
            row["reason"] = faults.get(row["sha256"], DUPLICATE)


def lost_images(private: Path, rows: Sequence[Json]) -> list[Json]:
    """The images of the set in place that the new one would lose. One that was renamed or edited is not lost."""
    sound_hashes = {row["sha256"] for row in rows if not _is_fault(row["reason"])}
    reasons = {row["image"]: row["reason"] for row in rows}
    lost = []
    for old in read_csv(private / SOURCE_MAP):
        reason = reasons.get(old["image"], str(NO_FILE))
        if reason and old["sha256"] not in sound_hashes:
            lost.append({"image": old["image"], "reason": reason})
    return lost


def leaked_images(private: Path, rows: Sequence[Json]) -> list[Json]:
    """The images that --exclude kept out of the set in place, and that the new one would store."""
    if not (private / LEFT_OUT).is_file():
        return []
    stored = {row["image"] for row in rows if not row["reason"]}
    excluded = [old for old in read_csv(private / LEFT_OUT) if old["reason"].startswith(Why.EXCLUDED)]
    return [old for old in excluded if old["image"] in stored]


def _is_fault(reason: str) -> bool:
    return bool(reason) and Reason.read(reason).is_fault
