"""The items of TRIPOD+AI (Collins et al., BMJ 2024), in our words: where each is, and what we cannot know."""

from uwfmil.report.tables.text_table import TextTable

# An item's number, its subject, where the report covers it, and what is left for the authors.
ITEMS = [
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


def checklist() -> TextTable:
    header = ["Item", "Subject", "In this report", "Only the authors can supply"]
    caption = "Submit the official checklist too: this is a guide to filling it in."
    return TextTable("tripod-ai", "TRIPOD+AI: what is here, and what you must add", header, ITEMS, caption, labels=4)
