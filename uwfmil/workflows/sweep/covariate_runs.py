"""The runs that covariates add to a sweep: one beside each head, and one alone for each fold."""

from collections.abc import Iterable, Mapping
from functools import cache

from uwfmil.cohort.cohort import Cohort
from uwfmil.cohort.covariates.variants import ALONE, joint_name
from uwfmil.core.keys import key_of
from uwfmil.workflows.sweep.steps.covariates import CovariateStep
from uwfmil.workflows.sweep.steps.head import HeadStep


def covariate_steps(
    heads: Iterable[HeadStep], cohorts: Mapping[str, Cohort], splits: Mapping[str, str]
) -> list[CovariateStep]:
    """`cohorts` and `splits`, which has the groups that deal the folds, are by data set."""

    @cache
    def values_key(dataset: str) -> str:
        cohort = cohorts[dataset]
        return key_of(cohort.covariates, cohort.covariate_values)

    joint = []
    alone: dict[tuple[object, ...], CovariateStep] = {}
    for head in sorted(heads, key=lambda head: head.arm_number):
        if not cohorts[head.dataset].covariates:
            continue
        step = CovariateStep(
            after=(splits[head.dataset],),
            dataset=head.dataset,
            cohort=head.cohort,
            data=head.data,
            split=head.split,
            values=values_key(head.dataset),
            target=head.target,
            variant=ALONE,
            seed=head.seed,
            fold=head.fold,
            fraction=head.fraction,
        )
        # With no images to train on, a seed only chooses the patients of a share of the labels.
        seed = head.seed if head.fraction < 1 else None
        alone.setdefault((head.dataset, head.target, head.fraction, seed, head.fold), step)

        beside_head = {
            "after": (head.group(),),
            "variant": joint_name(head.variant),
            "head": head.key(),
            "features": head.features,
            "model_folder": joint_name(head.model_folder),
        }
        joint.append(step.model_copy(update=beside_head))
    return [*joint, *alone.values()]
