"""`build` and `builds`."""

from enginehouse.cli import flags
from enginehouse.cli.flags import Arguments, Parser, connect
from enginehouse.cli.output import answer, note, note_unapplied, short, table, when
from enginehouse.cli.progress import Stages
from enginehouse.client import Job
from enginehouse.schema import enum_names
from enginehouse.v1.builder_pb2 import BuildState
from enginehouse.values import Artifact

SOURCE_HELP = "a hub id, a folder or file, an s3:// prefix, or random:SHAPE"
_LISTED = 50


def build(parser: Parser) -> None:
    parser.add_argument("source", help=SOURCE_HELP)
    parser.handle(_build)
    parser.add_argument("--no-wait", action="store_true", help="print the build's id and return at once")
    parser.add_argument("--upload", action="store_true", help="upload local files even if the builder can see them")
    flags.BUILD.add_to(parser)


def builds(parser: Parser) -> None:
    for listing in parser.listing(_list, "list builds, newest first"):
        states = list(enum_names(BuildState.DESCRIPTOR).values())
        listing.add_argument("--state", choices=states, help="list only builds in this state")
        listing.add_argument("--limit", type=int, metavar="N", help=f"the most to list (default {_LISTED})")
        flags.add_label_filter(listing)
    parser.set_defaults(limit=_LISTED)
    for name, handler, summary in [
        ("show", _show, "describe a build"),
        ("watch", _watch, "follow a build to its end"),
        ("cancel", _cancel, "stop a build"),
    ]:
        command = parser.command(name, summary)
        command.add_argument("id", help="the build's id")
        command.handle(handler)


def describe(artifact: Artifact) -> str:
    check = artifact.verification
    if check.kind == "compared" and artifact.options.get("task"):
        verdict = f"verified on {check.positions} texts, with a largest error of {check.max_error or 0:.2g}"
    elif check.kind == "compared":
        verdict = f"verified at {check.positions} positions, the same top token at {check.top1_agreement or 0:.0%}"
    else:
        verdict = f"verification: {check.kind} ({check.reason.rstrip('.')})"
    return f"{short(artifact.reference)}: {verdict}"


def _build(arguments: Arguments) -> None:
    with connect(arguments) as client:
        with Stages() as stages:
            options = flags.BUILD.read(arguments)
            upload = arguments.upload or None
            job = client.build(arguments.source, upload=upload, on_upload=stages.counter("upload"), **options)
        if arguments.no_wait:
            answer(arguments, job.get(), job.id)
        else:
            _follow(arguments, job)


def _follow(arguments: Arguments, job: Job) -> None:
    try:
        with Stages() as stages:
            stages.show("queue")
            artifact = job.wait(stages.event)
    except KeyboardInterrupt:
        note(f"The build goes on. To stop it: enginehouse builds cancel {job.id}")
        raise
    ended = job.get()
    note_unapplied(ended.unapplied_options)
    note(f"{'Reused' if ended.cached else 'Built'} {describe(artifact)}")
    answer(arguments, ended, artifact.reference)


def _list(arguments: Arguments) -> None:
    with connect(arguments) as client:
        found = client.list_builds(arguments.state, arguments.limit, labels=arguments.labels)
    table(
        arguments,
        found,
        {
            "ID": lambda build: build.id,
            "STATE": lambda build: build.state,
            "NAME": lambda build: build.name,
            "SUBMITTED": lambda build: when(build.create_time),
            "SOURCE": lambda build: short(build.source),
        },
    )


def _show(arguments: Arguments) -> None:
    with connect(arguments) as client:
        answer(arguments, client.job(arguments.id).get())


def _watch(arguments: Arguments) -> None:
    with connect(arguments) as client:
        job = client.job(arguments.id)
        job.get()  # watching would wait for an absent builder to come back
        _follow(arguments, job)


def _cancel(arguments: Arguments) -> None:
    with connect(arguments) as client:
        ended = client.job(arguments.id).cancel()
    answer(arguments, ended, f"{ended.id}: {ended.state}")
