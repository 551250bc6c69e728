"""The tables that close the report: weights, settings, versions, compute, and the TRIPOD+AI checklist."""

import platform
from importlib.metadata import version

from uwfmil.core.messages import hours_text
from uwfmil.encoders.sources.registry import describe
from uwfmil.method import Method, departures, dotted
from uwfmil.report.results.collected import ArmResults, SweepResults
from uwfmil.report.sections.methods import checksum_of
from uwfmil.report.tables.text_table import TextTable

LIBRARIES = ("torch", "torchvision", "timm", "pillow", "numpy", "scipy", "scikit-learn", "umap-learn")

# The items of TRIPOD+AI (Collins et al., BMJ 2024), in our words.
# Each has its number, its subject, where the report covers it, and what is left for the authors.
TRIPOD_ITEMS = [
    ("1–4", "Title, abstract, background and aims", "", "The clinical question, the intended use and users"),
    ("5", "Sources of data", "", "Where the images came from, and the dates of capture"),
    ("6", "Participants", "", "The setting, the sites, who was eligible, and any treatment"),
    ("7", "Data preparation", "Methods", "Any selection or quality control before the table was made"),
    ("8", "Outcome", "The split", "How labels were defined, who graded them, and what the graders could see"),
    ("9", "Predictors", "Methods", "The device, and how the images were taken"),
    ("10", "Sample size", "The split", "Why this many are enough"),
    ("11", "Missing data", "Missing values", "Why values are missing"),
    ("12", "Analysis", "Methods", "Any settings that were tried outside this study"),
    ("13", "Class imbalance", "Methods, Calibration", ""),
    ("14", "Fairness", "By subgroup", "Which groups matter, and what was done about any gap"),
    ("15", "Model output", "Methods", "Why the threshold suits the intended use"),
    ("16", "Training against evaluation", "The cohort by split", "How any external cohort differs"),
    ("17", "Ethics", "", "Approval and consent"),
    ("18", "Open science", "Versions", "Funding, conflicts, protocol, registration, and access to data and code"),
    ("19", "Patients and the public", "", "How they were involved"),
    ("20", "Participants' flow and traits", "From input to result, The cohort by split", "Traits not in the table"),
    ("21", "Numbers in each analysis", "The split", ""),
    ("22", "The model", "Methods, Weights", "Where the model's file can be had"),
    ("23", "Performance", "Scores, Clinical figures", ""),
    ("24", "Updating", "", "Any later recalibration"),
    ("25–27", "Discussion", "Shortcut audit", "Interpretation, limits, and use in care"),
]


def provenance(collected: SweepResults) -> list[TextTable]:
    arms = [arm for data in collected.datasets for arm in data.every_arm if arm.uses_images and not arm.is_selected]
    tables = [_weights_table(arms), _settings_table(arms), _versions_table(arms, collected.code)]
    if collected.gpu_hours:
        tables.append(_compute_table(collected.gpu_hours))
    return [*tables, _tripod_table(), _defaults_table()]


def _weights_table(arms: list[ArmResults]) -> TextTable:
    rows = set()
    for arm in arms:
        source = describe(arm.weights)
        for run in arm.runs:
            rows.add((arm.encoder, checksum_of(arm), run.about["precision"], run.about["device"], source))
    header = ["Encoder", "Hash", "Precision", "Heads trained on", "Source"]
    return TextTable("weights", "Weights", header, sorted(rows), labels=5)


def _settings_table(arms: list[ArmResults]) -> TextTable:
    by_variant = {}
    for arm in arms:
        changes = [f"{name} = {str(value).lower()}" for name, value in departures(arm.method).items()]
        by_variant[arm.variant] = ", ".join(changes) or "none"
    header = ["Variant", "Departures from the defaults"]
    return TextTable("settings", "Settings", header, list(by_variant.items()), labels=2)


def _versions_table(arms: list[ArmResults], code: str) -> TextTable:
    installed = {"uwfmil": code, "Python": platform.python_version()}
    installed |= {name: version(name) for name in LIBRARIES}
    of_runs = [run.about["versions"] for arm in arms for run in arm.runs]
    rows = []
    for name, here in installed.items():
        trained_with = sorted({versions[name] for versions in of_runs if name in versions})
        rows.append([name, here, ", ".join(trained_with)])
    caption = "The second column is what was installed where this report was drawn."
    return TextTable("versions", "Versions", ["Package", "Version", "Heads trained with"], rows, caption, labels=3)


def _compute_table(hours: dict[str, float]) -> TextTable:
    rows = [[stage, hours_text(spent)] for stage, spent in hours.items()]
    rows.append(["all", hours_text(sum(hours.values()))])
    caption = "Of every attempt made in this folder, under earlier settings too. Pretraining is counted in its own."
    return TextTable("compute", "Compute", ["Stage", "GPU hours"], rows, caption)


def _tripod_table() -> TextTable:
    title = "TRIPOD+AI: what is here, and what you must add"
    header = ["Item", "Subject", "In this report", "Only the authors can supply"]
    caption = "Submit the official checklist too: this is a guide to filling it in."
    return TextTable("tripod-ai", title, header, TRIPOD_ITEMS, caption, labels=4)


def _defaults_table() -> TextTable:
    rows = [[name, str(value).lower()] for name, value in dotted(Method()).items()]
    return TextTable("defaults", "The defaults, which are the paper's protocol", ["Setting", "Value"], rows, labels=2)
