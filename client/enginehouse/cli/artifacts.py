"""`artifacts`."""

import re

from enginehouse.cli.flags import Arguments, Options, Parser, add_label_filter, connect, key_and_value
from enginehouse.cli.output import answer, short, size, table, when
from enginehouse.cli.progress import Stages
from enginehouse.client import Client
from enginehouse.v1 import artifact_pb2

_TAG = Options("options", artifact_pb2.TagArtifactRequest, without=("reference", "tag"))
_PULL = Options("options", artifact_pb2.DownloadArtifactRequest, without=("reference", "offset"))
_GC = Options("options", artifact_pb2.CollectGarbageRequest, without=())


def artifacts(parser: Parser) -> None:
    for listing in parser.listing(_list, "list artifacts"):
        listing.add_argument("--name", help="list only this name")
        add_label_filter(listing)

    def command(name: str, summary: str) -> Parser:
        command = parser.command(name, summary)
        command.add_argument("reference", help="NAME, NAME:TAG or NAME@sha256:...")
        return command

    command("show", "describe an artifact").handle(_show)
    command("delete", "remove a tag; `gc` then frees the files").handle(_delete)
    tag = command("tag", "point a tag at an artifact")
    tag.add_argument("tag", help="NAME:TAG")
    tag.handle(_tag)
    _TAG.add_to(tag)
    label = command("label", "set labels; an empty value removes one")
    label.add_argument("changes", nargs="+", type=key_and_value, metavar="KEY=VALUE", help="the labels")
    label.handle(_label)
    pull = command("pull", "download an artifact, checking its digests")
    pull.add_argument("folder", help="where to put the files")
    pull.handle(_pull)
    _PULL.add_to(pull)
    collect = parser.command("gc", "free what no tag, served model or adapter uses")
    collect.handle(_collect)
    _GC.add_to(collect)


def in_full(client: Client, reference: str) -> str:
    """Listings cut digests short, and what they print must do as an argument."""
    if cut := re.fullmatch(r"(.+)@(sha256:[0-9a-f]{12,63})", reference):
        found = [artifact for artifact in client.list_artifacts(cut[1]) if artifact.digest.startswith(cut[2])]
        if len(found) == 1:
            return found[0].reference
    return reference


def _list(arguments: Arguments) -> None:
    with connect(arguments) as client:
        found = client.list_artifacts(arguments.name, labels=arguments.labels)
    table(
        arguments,
        found,
        {
            "NAME": lambda artifact: artifact.name,
            "TAGS": lambda artifact: ",".join(artifact.tags),
            "DIGEST": lambda artifact: short(artifact.digest),
            "SIZE": lambda artifact: size(sum(file.size for file in artifact.files)),
            "VERIFICATION": lambda artifact: artifact.verification.kind,
            "CREATED": lambda artifact: when(artifact.create_time),
        },
    )


def _show(arguments: Arguments) -> None:
    with connect(arguments) as client:
        answer(arguments, client.get_artifact(in_full(client, arguments.reference)))


def _tag(arguments: Arguments) -> None:
    with connect(arguments) as client:
        artifact = client.tag(in_full(client, arguments.reference), arguments.tag, **_TAG.read(arguments))
    tag = arguments.tag if ":" in arguments.tag else f"{arguments.tag}:latest"
    answer(arguments, artifact, f"{tag} is {artifact.digest}")


def _label(arguments: Arguments) -> None:
    with connect(arguments) as client:
        artifact = client.label_artifact(in_full(client, arguments.reference), dict(arguments.changes))
    answer(arguments, artifact, " ".join(f"{key}={value}" for key, value in sorted(artifact.labels.items())))


def _pull(arguments: Arguments) -> None:
    with connect(arguments) as client, Stages() as stages:
        reference, progress = in_full(client, arguments.reference), stages.counter("pull")
        artifact = client.pull(reference, arguments.folder, progress=progress, **_PULL.read(arguments))
    answer(arguments, artifact, f"Pulled {short(artifact.reference)} to {arguments.folder}")


def _delete(arguments: Arguments) -> None:
    with connect(arguments) as client:
        tags = client.delete_artifact(in_full(client, arguments.reference))
    answer(arguments, {"tags": tags}, f"Deleted {', '.join(tags)}")


def _collect(arguments: Arguments) -> None:
    options = _GC.read(arguments)
    with connect(arguments) as client:
        freed = client.collect_garbage(**options)
    verb = "Would free" if options.get("dry_run") else "Freed"
    answer(arguments, freed, f"{verb} {size(freed.freed_bytes)}: {freed.artifacts} artifacts, {freed.blobs} blobs")
