"""The names of the variants that a study with covariates has beside its own."""

ALONE = "covariates"
NO_ENCODER = "none"  # in the tables' encoder column, for the covariates alone
_SUFFIX = f"+{ALONE}"


def joint_name(variant: str) -> str:
    return variant + _SUFFIX


def is_joint(variant: str) -> bool:
    return variant.endswith(_SUFFIX)


def image_variant(variant: str) -> str:
    """The variant whose heads a joint one takes. Any other is its own."""
    return variant.removesuffix(_SUFFIX)
