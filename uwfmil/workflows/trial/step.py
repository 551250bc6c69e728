"""The one step of a trial."""

from uwfmil.cluster.step import Context, Needs, Outcome, Step


class TrialStep(Step):
    """The step that runs the trial, and returns its findings as its result."""

    stage = "doctor"
    default_needs = Needs("main", minutes=10, cpus=4, memory_gb=16)

    id: str  # new each time, so that the trial always runs
    device: str

    def key(self) -> str:
        return self.id

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.device == "cuda")

    def run(self, context: Context) -> Outcome:
        from uwfmil.workflows.trial.paths import try_paths

        return Outcome(result={"findings": list(try_paths(self.device))})
