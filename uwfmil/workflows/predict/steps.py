"""The two stages of `predict --slurm`: arrays run the networks into the cache, and one job writes the files from it."""

from contextlib import chdir
from pathlib import Path

from uwfmil.cluster.ledger import Ledger
from uwfmil.cluster.step import Context, Needs, Outcome, Step
from uwfmil.cohort.example import Example, ImageFile
from uwfmil.core.errors import WorkError
from uwfmil.core.files import read_json, write_json
from uwfmil.core.keys import hash_file, key_of
from uwfmil.core.machine import cores
from uwfmil.core.messages import counted, progress, say
from uwfmil.imaging.pixels import unreadable_source
from uwfmil.imaging.settings import Images
from uwfmil.mil.saved.ensemble import Ensemble
from uwfmil.mil.saved.model_file import read_card
from uwfmil.workflows.predict.reading import ExampleReader
from uwfmil.workflows.predict.run import PredictRun, Request
from uwfmil.workflows.sweep.steps.merge import require_current


class PredictStep(Step):
    """Takes one chunk of examples through the encoder and the heads, but for those that the cache holds."""

    stage = "predict"
    default_needs = Needs("process", cpus=4, memory_gb=12)

    models: list[Path]
    weights: str | None  # a copy on disk of their encoder's, unless they hold it
    images: Images
    cache: Path
    store: str  # the key of the store that it fills
    device: str
    chunk: int  # its number
    files: str  # a hash of the chunk's paths and stamps

    def name(self) -> str:
        return f"{self.group()}/{self.chunk}"

    def needs(self) -> Needs:
        return self.default_needs._replace(gpu=self.device != "cpu")

    def key(self) -> str:
        return key_of(self.stage, self.cache, self.store, self.chunk, self.files)

    def write_paths(self, ledger: Ledger, paths: list[list[str]]) -> None:
        """Each example's files. A plan that held them all would be read whole by every task."""
        write_json(self._paths_file(ledger), {"paths": paths})

    def _paths_file(self, ledger: Ledger) -> Path:
        return ledger.folder / "chunks" / f"{self.files}.json"

    def run(self, context: Context) -> Outcome:
        import torch

        torch.set_num_threads(cores())
        ensemble = Ensemble(self.models, read_card(self.models[0]), self.device, self.weights)
        reader = ExampleReader(ensemble, self.images, self.cache)
        assert reader.cache
        if reader.cache.outputs.key != self.store:
            raise WorkError("The model changed after this task was planned; run the command again.")

        examples = []
        for paths in read_json(self._paths_file(context.ledger))["paths"]:
            examples.append(Example(tuple(ImageFile("", path) for path in paths), None))
        try:
            with progress("Predicting", len(examples)) as show:
                for done, _ in enumerate(reader.read(examples), start=1):
                    show(done, "")
                    context.stop.check()
        except (FileNotFoundError, PermissionError) as error:
            if any(error.filename in (image.path for image in example.images) for example in examples):
                raise unreadable_source(error) from None
            raise
        say(f"The cache held {reader.spared:,} of {counted(len(examples), 'example')}.")
        return Outcome(published=reader.cache.files())


class ScoreStep(Step):
    """Runs `predict` itself, on a CPU, once the cache holds all that the networks have to say."""

    stage = "score"
    default_needs = Needs("main", memory_gb=12)

    request: Request
    folder: Path  # where the command was typed
    inputs: str  # the `inputs_key` of its run, when it was planned
    chunks: str  # a hash of the keys of the steps that it waits for

    def key(self) -> str:
        return key_of(self.stage, self.request, self.folder, self.inputs, self.chunks)

    def run(self, context: Context) -> Outcome:
        with chdir(self.folder):
            run = PredictRun(self.request)
            if inputs_key(run) != self.inputs:
                raise WorkError(
                    "The model, the table or the list of images changed while the jobs were queued; "
                    "run the command again, which keeps the finished work."
                )
            require_current(self, context)
            summary = run.run("cpu")
        return Outcome(
            published=[self.folder / path for path in summary.written], result=summary.model_dump(mode="json")
        )


def inputs_key(run: PredictRun) -> str:
    """Changes with the models, and with anything that the table or the folder says of an example."""
    return key_of([hash_file(file) for file in run.chosen.files], run.settings, run.examples)
