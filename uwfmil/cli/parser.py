"""The command line's arguments. It imports nothing heavy, so --help is quick."""

import argparse
from pathlib import Path
from typing import NoReturn

from uwfmil.core.errors import InputError
from uwfmil.core.version import __version__


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} needs an = in it")
    return name.strip(), value.strip()


def _table_options(parser: Parser, *, labels: bool, splits: bool) -> None:
    group = parser.add_argument_group("reading the data")
    for column in ["image", "patient"] + ["label"] * labels + ["split", "eye"] * splits:
        group.add_argument(f"--{column}-column", metavar="NAME", help=f"the table's {column} column")
    group.add_argument(
        "--patient-pattern", metavar="REGEX", help="finds the patient in an image's path, like '^([^/]+)/'"
    )
    group.add_argument("--image-root", metavar="DIR", help="where the table's images are (default: beside it)")
    group.add_argument("--sheet", metavar="NAME", help="the workbook's sheet")
    if labels:
        group.add_argument(
            "--map", action="append", type=pair, metavar="OLD=NEW", help="rename or merge a label (repeatable)"
        )
        group.add_argument("--drop", action="append", metavar="LABEL", help="leave a label's images out (repeatable)")
    if splits:
        group.add_argument(
            "--classes",
            type=lambda text: [n.strip() for n in text.split(",")],
            metavar="A,B",
            help="in order, lowest or negative first",
        )
        group.add_argument("--task", choices=("binary", "graded", "multiclass"))
        group.add_argument(
            "--preset", choices=("mmrdr", "deepdrid", "tumour"), help="a public data set, as it is published"
        )
        group.add_argument(
            "--folds", type=positive, metavar="K", help="where the data has no split of its own (default: 5)"
        )
        group.add_argument(
            "--group-repeats", action="store_const", const=True, help="keep repeat images of one eye in one fold"
        )
        group.add_argument(
            "--allow", action="append", choices=("missing", "overlap", "conflicts"), help="go on despite this fault"
        )
        group.add_argument(
            "--by", action="append", metavar="COLUMN", help="also report scores by this column (repeatable)"
        )


def _set_option(parser: Parser, example: str) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"change a setting, like {example}"
    )


def _device_option(parser: Parser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")


def _launch_options(parser: Parser, out: str, *, pool: bool) -> None:
    parser.add_argument("--out", type=Path, default=Path(out), metavar="DIR", help=f"(default: {out})")
    group = parser.add_argument_group("where it runs")
    group.add_argument("--slurm", action="store_true", help="submit it to Slurm, and return")
    group.add_argument("--wait", action="store_true", help="follow the Slurm jobs to their end")
    group.add_argument("--profile", type=Path, metavar="FILE", help="the cluster profile (default: cluster.toml)")
    group.add_argument("--dry-run", action="store_true", help="show the tasks and sbatch scripts, and start nothing")
    if pool:
        group.add_argument(
            "--workers", "--processes", type=positive, metavar="N", help="local workers (default: one a GPU, or a core)"
        )


def _choice_options(parser: Parser) -> None:
    for name in ("dataset", "encoder", "variant"):
        parser.add_argument(f"--{name}", metavar="NAME", help=f"which {name} of the sweep")


def _shard(parser: Parser) -> None:
    parser.add_argument("data", nargs="?", metavar="IMAGES", help="a folder or a table")
    parser.add_argument(
        "--exclude",
        action="extend",
        nargs="+",
        type=Path,
        default=[],
        metavar="DATA",
        help="labelled cohorts, or a study file, to keep out",
    )
    parser.add_argument("--format", choices=("png", "jpeg"), help="png is lossless (default); jpeg is faster")
    parser.add_argument("--verify", action="store_true", help="check the shards' counts and checksums")
    parser.add_argument("--overwrite", action="store_true", help="replace shards of other images or settings")
    _set_option(parser, "max_rejected=0.2")
    _launch_options(parser, "shards", pool=True)
    _table_options(parser, labels=False, splits=False)


def _pretrain(parser: Parser) -> None:
    parser.add_argument(
        "recipe", nargs="?", type=Path, metavar="RECIPE", help="a file of settings (default: the paper's)"
    )
    parser.add_argument("--shards", type=Path, default=Path("shards"), metavar="DIR", help="(default: shards)")
    parser.add_argument("--gpus", type=positive, metavar="N", help="GPUs on each node (default: 1)")
    parser.add_argument("--nodes", type=positive, default=1, metavar="N", help="with --slurm")
    parser.add_argument("--processes", type=positive, metavar="N", help="ranks on each node, on the CPU")
    parser.add_argument("--model", choices=("tiny", "small", "base", "large"), help="(default: small)")
    parser.add_argument("--init", metavar="timm:NAME", help="continue from a published ViT")
    parser.add_argument("--weights", metavar="FILE", help="a copy on disk of the weights that --init names")
    parser.add_argument("--epochs", type=positive, metavar="N")
    parser.add_argument("--batch-size", type=positive, metavar="N", help="crops a step, over all ranks")
    parser.add_argument("--tracker", choices=("tensorboard", "wandb"))
    _device_option(parser)
    _set_option(parser, "learning_rate=1e-4")
    _launch_options(parser, "runs/pretrain", pool=False)


def _sweep(parser: Parser) -> None:
    parser.add_argument(
        "study",
        nargs="?",
        type=Path,
        metavar="STUDY",
        help="a study file (default: uwfmil.toml, unless --data is given)",
    )
    parser.add_argument("--data", metavar="DATA", help="a table, or a folder of class folders")
    parser.add_argument(
        "--encoder",
        action="append",
        metavar="NAME",
        help="a preset, timm:NAME, hf:REPO or a pretrain folder (repeatable)",
    )
    parser.add_argument(
        "--weights", action="append", type=pair, metavar="ENCODER=PATH", help="a copy on disk of an encoder's weights"
    )
    parser.add_argument("--seeds", type=positive, metavar="N", help="seeds 0 to N - 1 (default: 3)")
    parser.add_argument("--recipe", choices=("paper", "strong"), help="the head's settings (default: paper)")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="prepared images and features (default: OUT/cache)")
    parser.add_argument("--no-report", action="store_true", help="write the tables alone")
    _device_option(parser)
    _set_option(parser, "head.epochs=50")
    _launch_options(parser, "runs/sweep", pool=True)
    _table_options(parser, labels=True, splits=True)


def _check(parser: Parser) -> None:
    parser.add_argument("data", metavar="DATA", help="a table, a folder of class folders, or a study file")
    parser.add_argument("--dataset", metavar="NAME", help="which data set of a study file")
    parser.add_argument("--json", action="store_true", help="print every finding as JSON")
    parser.add_argument(
        "--shards",
        action="append",
        type=Path,
        default=[],
        metavar="DIR",
        help="look for overlap with a pretraining set",
    )
    parser.add_argument(
        "--contact-sheet", type=Path, metavar="FILE", help="(default: runs/check/contact-sheet.png; none with --json)"
    )
    _set_option(parser, "images.bit_depth=12")
    _table_options(parser, labels=True, splits=True)


def _predict(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model's file, or a sweep's folder for an ensemble")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="a folder, a table, or image files")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("--heatmaps", type=Path, metavar="DIR", help="also draw each image's attention")
    parser.add_argument("--weights", metavar="PATH", help="a copy on disk of the encoder's weights")
    _set_option(parser, "images.bit_depth=12")
    _choice_options(parser)
    _device_option(parser)
    _table_options(parser, labels=True, splits=False)


def _export(parser: Parser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep's folder")
    parser.add_argument("--format", choices=("h5", "pt"), default="h5")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    _choice_options(parser)
    _device_option(parser)


def build_parser() -> Parser:
    parser = Parser(
        prog="uwfmil", description="Attention-MIL studies of ultra-widefield retinal images.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"uwfmil {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, folder: bool = False) -> Parser:
        made = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        if folder:
            made.add_argument(
                "folder", nargs="?", type=Path, default=Path("runs/sweep"), metavar="DIR", help="(default: runs/sweep)"
            )
        return made

    command("demo", "run the whole pipeline on generated images").add_argument(
        "--out", type=Path, default=Path("runs/demo"), metavar="DIR"
    )
    command("init", "write a commented study file and cluster profile")
    command("doctor", "say what works on this machine").add_argument("--profile", type=Path, metavar="FILE")
    _check(command("check", "say what a data set holds, and what is wrong with it"))
    _shard(command("shard", "pack unlabelled images into WebDataset shards"))
    _pretrain(command("pretrain", "pretrain a masked autoencoder on shards"))
    _sweep(command("sweep", "train and compare a head for each encoder, seed and fold"))
    status = command("status", "show a run's tasks, and why any failed", folder=True)
    status.add_argument("--json", action="store_true")
    status.add_argument("--watch", action="store_true", help="keep showing it until it ends")
    logs = command("logs", "print the end of the failed tasks' logs, or of those named", folder=True)
    logs.add_argument("task", nargs="?", metavar="TASK", help="part of a task's name, like fold2")
    command("cancel", "cancel a run's Slurm jobs", folder=True)
    command("report", "merge a sweep again, and draw its report", folder=True)
    _predict(command("predict", "grade new images with a trained model"))
    _export(command("export", "write tile features for other MIL tools"))
    return parser
