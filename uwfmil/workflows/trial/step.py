"""The one step of a trial."""

import traceback
from pathlib import Path

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.core.errors import InputError, WorkError, first_line
from uwfmil.core.files import read_json_if_there, write_json
from uwfmil.core.messages import Finding
from uwfmil.workflows.trial.watch import Watch

FINDINGS = "findings.json"  # of the ranks, so far


class TrialStep(Step):
    """The step that runs the trial, and returns its findings as its result."""

    stage = "doctor"
    default_needs = Needs("main", minutes=10, cpus=4, memory_gb=16)

    id: str  # new each time, so that the trial always runs
    device: str
    ranks: int | None = None  # on each node. With none, it tries the fast paths in one process
    nodes: int = 1
    seconds: float = 0  # that ranks get

    def key(self) -> str:
        return self.id

    def needs(self) -> Needs:
        needs = self.default_needs._replace(gpu=self.device == "cuda")
        if self.ranks:
            return needs._replace(runs_in="ranks", ranks=self.ranks, nodes=self.nodes)
        return needs

    @property
    def all_ranks(self) -> int:
        return (self.ranks or 1) * self.nodes

    def scratch(self, ledger: Ledger) -> Path:
        return ledger.folder / "trial" / self.id

    def findings_so_far(self, ledger: Ledger) -> list[Finding]:
        """What the ranks had found when they failed."""
        record = read_json_if_there(self.scratch(ledger) / FINDINGS)
        return [Finding(*fields) for fields in record.get("findings", [])]

    def run(self, context: Context) -> Outcome:
        if self.ranks:
            return Outcome(result={"findings": self._try_ranks(context)})
        from uwfmil.workflows.trial.paths import try_paths

        return Outcome(result={"findings": list(try_paths(self.device))})

    def _try_ranks(self, context: Context) -> list[Finding]:
        folder = self.scratch(context.ledger)
        watch = Watch(folder, context.rank, self.seconds, context.stop)
        findings = []
        try:
            with watch.watching():
                watch.mark("importing torch")
                from uwfmil.workflows.trial.rank_checks import RankChecks

                for finding in RankChecks(self.device, self.all_ranks, folder, watch).findings():
                    findings.append(finding)
                    if context.rank == 0:
                        write_json(folder / FINDINGS, {"findings": findings})
        except InputError:  # such as no GPU in the job, whose message is whole as it is
            raise
        except Exception as error:
            traceback.print_exc()
            raise WorkError(f"{watch.position().name} failed while {watch.doing}: {first_line(error)}") from error
        return findings
