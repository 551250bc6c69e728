"""The commands that start work."""

import shlex
from argparse import Namespace
from pathlib import Path

from uwfmil.cli.options import dataset_flags, given
from uwfmil.cli.printing import summary_tables
from uwfmil.core.config import nested, parse_assignments, validated
from uwfmil.core.errors import InputError, WorkError, listed
from uwfmil.core.messages import counted, say
from uwfmil.core.settings import Sharding
from uwfmil.shards.index import INDEX, SPLITS, damaged, faults, read_index
from uwfmil.shards.sources import LEFT_OUT, PRIVATE, SOURCES
from uwfmil.study import pretraining, sharding
from uwfmil.study import sweep as sweeping
from uwfmil.study.definition import define
from uwfmil.study.demo import prepare_demo
from uwfmil.study.launch import Launch, conclude, find_ledger


def _launch(options: Namespace) -> Launch:
    return Launch(**given(options, "slurm", "wait", "dry_run", "profile", "device", "workers"))


def shard(options: Namespace) -> None:
    out = options.out
    if options.verify and (options.data is None or Path(options.data, INDEX).is_file()):
        return _verify(Path(options.data or out))
    if options.data is None:
        raise InputError("There is nothing to shard; give a folder or a table of images.")
    if options.verify and (out / INDEX).is_file():
        return _verify(out)
    how = validated(Sharding, nested(parse_assignments(options.set) | given(options, "format")), "Settings")
    if sharding.shard(dataset_flags(options), options.exclude, how, out, _launch(options), options.overwrite):
        conclude(out, find_ledger(out))
        index = read_index(out)
        by = "patient" if index.about["by_patient"] else "image, since no patient ids were given"
        print(f"{out}: " + ", ".join(f"{index.count(split):,} {split}" for split in SPLITS) + f", split by {by}.")
        if index.about["left_out"]:
            say(f"Left out: {index.about['left_out']}; see {out / PRIVATE / LEFT_OUT}.")
        say(f"{out / PRIVATE / SOURCES} maps keys back to files. Leave {PRIVATE}/ behind when you share the shards.")
        if options.verify:
            _verify(out)
    return None


def _verify(folder: Path) -> None:
    index = read_index(folder)
    if found := faults(index, thorough=True):
        raise WorkError(damaged(found))
    print(
        f"{folder}: {counted(len(index.shards), 'shard')} and {counted(sum(map(index.count, SPLITS)), 'image')} "
        "match the index."
    )


def pretrain(options: Namespace) -> None:
    overrides = parse_assignments(options.set) | given(options, "model", "init", "epochs", "batch_size", "tracker")
    how, out = pretraining.load_recipe(options.recipe, overrides), options.out
    hardware = pretraining.Hardware(options.gpus, options.processes, options.nodes)
    if pretraining.pretrain(how, options.shards, out, hardware, _launch(options), options.weights):
        conclude(out, ledger := find_ledger(out))
        result = ledger.read("done", ledger.current()[0].tasks[0].key)["result"]
        test = "undefined" if result["test_loss"] is None else f"{result['test_loss']:.5f}"
        print(
            f"Best of {counted(result['epochs'], 'epoch')}: epoch {result['best_epoch']}, with validation loss "
            f"{result['val_loss']:.5f} "
            f"(predicting the mean: {result['val_loss_of_mean']:.5f}) and test loss {test}."
        )
        say(f"Use it with: uwfmil sweep --encoder {shlex.quote(str(out))}")


def sweep(options: Namespace) -> None:
    flags = {
        "encoders": options.encoder,
        "recipe": options.recipe,
        "weights": dict(options.weights or ()),
        "seeds": list(range(options.seeds or 0)),
    }
    overrides = parse_assignments(options.set) | {f"sweep.{name}": value for name, value in flags.items() if value}
    definition = define(options.study, dataset_flags(options), overrides)
    if sweeping.sweep(definition, options.out, options.cache, _launch(options), not options.no_report):
        _show_results(options.out)
        conclude(options.out, find_ledger(options.out))


def report(options: Namespace) -> None:
    try:
        sweeping.report(options.folder)
    finally:
        _show_results(options.folder)


def _show_results(out: Path) -> None:
    frozen = sweeping.open_sweep(out)
    for note in sweeping.data_notes(frozen):
        say(note)
    if frozen.is_merged():
        print(summary_tables(out / "summary.csv"))
        say(
            f"The tables are in {out}"
            + (f", and the report is {out / 'report.html'}" if (out / "report.html").exists() else ".")
        )
        if missing := frozen.merged()["missing"]:
            say(f"Missing from them: {listed(missing, 8)}.")


def demo(options: Namespace) -> None:
    from uwfmil.cli.main import run

    for command in prepare_demo(options.out):
        say(f"\n$ uwfmil {shlex.join(command)}")
        run(command)
    say("These scores are from synthetic images. To use your own, start with `uwfmil check`.")
