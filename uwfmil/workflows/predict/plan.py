"""Plans `predict --slurm`, and submits it."""

import math
from pathlib import Path

from uwfmil.cluster.graph import Plan, Task
from uwfmil.cluster.local import Pool
from uwfmil.core.errors import InputError
from uwfmil.core.iterables import chunks
from uwfmil.core.keys import key_of, stamp_of
from uwfmil.core.messages import counted, say
from uwfmil.imaging.pixels import try_decoders
from uwfmil.workflows.launch import Launch, raise_if_failed, start
from uwfmil.workflows.outputs import ledger_for
from uwfmil.workflows.predict.cache import PredictionCache
from uwfmil.workflows.predict.run import PredictRun, Request
from uwfmil.workflows.predict.steps import PredictStep, ScoreStep, inputs_key
from uwfmil.workflows.predict.summary import Summary
from uwfmil.workflows.sweep.plan import CHUNKS, MAX_CHUNK, MIN_CHUNK


def work_folder(table: Path) -> Path:
    return table.with_suffix(".predicting")


def run_prediction(request: Request, launch: Launch) -> Summary | None:
    """Here, or on Slurm. None if the work was only shown or queued."""
    if launch.slurm:
        return _run_on_slurm(request, launch)
    if launch.dry_run or launch.profile:
        raise InputError("--dry-run and --profile are for Slurm's jobs; add --slurm, or leave them out.")
    try:
        return PredictRun(request).run(launch.device)
    except KeyboardInterrupt:
        if request.cache:
            raise
        raise KeyboardInterrupt("Stopped. With --cache DIR, finished work is kept and a run resumes.") from None


def _run_on_slurm(request: Request, launch: Launch) -> Summary | None:
    if request.heatmaps:
        raise InputError("--heatmaps is not drawn on Slurm; predict the images that you want to see without --slurm.")
    device = launch.checked_device()
    run = PredictRun(request)
    folder = work_folder(request.out)
    ledger = ledger_for(folder, ScoreStep)
    cache = (request.cache or folder / "cache").absolute()
    images = run.settings.images
    paths = [[image.path for image in example.images] for example in run.examples]
    try_decoders((path for own in paths for path in own if path), images)

    weights = run.chosen.weights_on_disk(request.weights)  # a compute node may have no network
    store = PredictionCache(cache, run.chosen.ensemble(device, weights), images).outputs.key
    chunk_size = min(max(math.ceil(len(paths) / CHUNKS), MIN_CHUNK), MAX_CHUNK)
    path_chunks = list(chunks(paths, chunk_size))
    steps = [
        PredictStep(
            models=[file.absolute() for file in run.chosen.files],
            weights=weights,
            images=images,
            cache=cache,
            store=store,
            device=device,
            chunk=number,
            files=key_of(chunk, [stamp_of(path) for own in chunk for path in own if path]),
        )
        for number, chunk in enumerate(path_chunks)
    ]
    last = ScoreStep(
        after=(PredictStep.stage,),
        request=request.model_copy(update={"cache": cache, "weights": weights}),
        folder=Path.cwd(),
        inputs=inputs_key(run),
        chunks=key_of([step.key() for step in steps]),
    )
    plan = Plan.of([*steps, last])

    def before_start(to_do: list[Task]) -> None:
        for step, chunk in zip(steps, path_chunks, strict=True):
            step.write_paths(ledger, chunk)
        if to_do:
            examples = counted(len(paths), run.chosen.card.unit)
            say(f"{examples}; {len(to_do):,} of {counted(len(plan.tasks), 'task')} to do.")

    if not start(folder, ledger, plan, launch, Pool(), before_start):
        return None
    raise_if_failed(folder)
    return Summary(**ledger.result(last.key()))
