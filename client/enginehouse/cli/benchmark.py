"""`bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from enginehouse.bench import Report, Spread, Workload, measure
from enginehouse.cli import flags
from enginehouse.cli.building import SOURCE_HELP
from enginehouse.cli.flags import Arguments, Parser, connect
from enginehouse.cli.output import size, table
from enginehouse.cli.progress import Stages
from enginehouse.cli.servers import add_private_options, private_model, private_options
from enginehouse.client import Client
from enginehouse.errors import invalid

_SET_BY_WORKLOAD = ("max_tokens", "lora", "prompt_table")


def bench(parser: Parser) -> None:
    parser.epilog = "Prompts are random tokens. Unless flags say otherwise, decoding is greedy and ignores end tokens."
    parser.add_argument("model", nargs="?", help="a model that the runtime already serves")
    parser.handle(_bench)
    add = partial(parser.add_argument, group="workload")
    add("--shape", help="start private services with random weights, such as llama-3.1-8b or flan-t5-large")
    add("--source", help=f"start private services with {SOURCE_HELP}")
    add("--concurrency", type=flags.integers, default=[1], metavar="N,N", help="requests in flight; a case for each")
    add("--requests", type=int, metavar="N", help="requests in a case (default: 4 times the concurrency)")
    add("--input-len", type=int, default=Workload.input_len, metavar="N", help="prompt tokens (default %(default)s)")
    add("--output-len", type=int, default=Workload.output_len, metavar="N", help="new tokens (default %(default)s)")
    add("--warmup", type=int, metavar="N", help="short requests before the clock starts (default: the concurrency)")
    add("--lora", type=flags.names, default=(), metavar="A,B", help="LoRA adapters to use in rotation")
    add("--prompt-table", type=flags.names, default=(), metavar="A,B", help="prompt tables to use in rotation")
    flags.GENERATION.add_to(parser, without=_SET_BY_WORKLOAD)
    add_private_options(parser)


def _bench(arguments: Arguments) -> None:
    reports: list[Report] = []
    workloads = [_workload(arguments, concurrency) for concurrency in arguments.concurrency]
    with _target(arguments) as (client, model), Stages() as stages:
        for workload in workloads:
            stage = f"{workload.concurrency} at once"
            stages.show(stage)
            reports.append(measure(client, model, workload, stages.counter(stage, "requests")))
    table(
        arguments,
        reports,
        {
            "CONCURRENCY": lambda report: report.workload.concurrency,
            "REQUESTS": lambda report: report.workload.requests,
            "TOKENS/S": lambda report: f"{report.output_tokens_per_second:,.1f}",
            "FIRST TOKEN MS p50/p90/p99": lambda report: _percentiles(report.first_token_ms),
            "PER TOKEN MS p50/p90/p99": lambda report: _percentiles(report.per_token_ms),
            "ACCEPTED/DRAFTED": lambda report: (
                f"{report.accepted_tokens:,} / {report.drafted_tokens:,}" if report.drafted_tokens else "-"
            ),
            "PEAK MEMORY": lambda report: size(report.peak_memory_bytes) if report.peak_memory_bytes else "-",
            "CLIENT CPU": lambda report: f"{report.client_cpu:.0%}",
        },
    )


@contextmanager
def _target(arguments: Arguments) -> Iterator[tuple[Client, str]]:
    if sum(choice is not None for choice in (arguments.model, arguments.shape, arguments.source)) != 1:
        raise invalid("INVALID_OPTION", "Give one of a served MODEL, --shape and --source.")
    if arguments.model is None:
        if "runtime" in arguments or "builder" in arguments:
            raise invalid("INVALID_OPTION", "--shape and --source start private services. For yours, name a MODEL.")
        with private_model(arguments, arguments.source or f"random:{arguments.shape}") as (client, model):
            yield client, model.name
    elif unusable := [name for options in private_options(arguments) for name in options]:
        raise invalid(
            "INVALID_OPTION", f"`{unusable[0]}` cannot change a served model. Use it with --shape or --source."
        )
    else:
        with connect(arguments) as client:
            yield client, arguments.model


def _workload(arguments: Arguments, concurrency: int) -> Workload:
    return Workload(
        requests=4 * concurrency if arguments.requests is None else arguments.requests,
        concurrency=concurrency,
        input_len=arguments.input_len,
        output_len=arguments.output_len,
        options=flags.GENERATION.read(arguments, without=_SET_BY_WORKLOAD),
        loras=arguments.lora,
        prompt_tables=arguments.prompt_table,
        warmup=arguments.warmup,
    )


def _percentiles(spread: Spread | None) -> str:
    return f"{spread.p50:.2f} / {spread.p90:.2f} / {spread.p99:.2f}" if spread else "-"
