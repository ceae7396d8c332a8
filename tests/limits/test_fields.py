"""Each field of each RPC and route, alone and in pairs, at and past its limits. docs/limits.md, held true."""

import os
import random
import re
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from enginehouse.endpoint import METHODS
from enginehouse.schema import is_repeated
from service_core.rpc.limits import LIMITS
from tests.limits.bystander import bystander
from tests.limits.calls import ways
from tests.limits.edges import NoLimit, edges

MANUAL = (Path(__file__).parents[2] / "docs/limits.md").read_text()
SEED, PAIRS = (int(os.environ.get(f"ENGINEHOUSE_TEST_{name}", usual)) for name, usual in (("SEED", 0), ("PAIRS", 80)))
ANSWERS = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED", "PERMISSION_DENIED"}
ANSWERS |= {"RESOURCE_EXHAUSTED", "OUT_OF_RANGE", "HTTP 504"}
OVER_A_LIMIT = re.compile(r"(?<!in all); the most is|: the most is|: expected \w+ (of length )?[<>]")


@pytest.fixture
def model(serve):
    return serve(max_lora_rank=8, max_virtual_tokens=8, max_beam_width=2, max_output_len=4).name


def faults(cases):
    found = []
    for way, *chosen in cases:
        code, message = way.call(*chosen)
        # In a pair, one field can replace the other, or be refused first.
        past = chosen[0].past if len(chosen) == 1 else None
        if (
            code not in ANSWERS
            or len(message) > 8000
            or (past and code == "OK")
            or (past is False and OVER_A_LIMIT.search(message))
        ):
            found.append(f"{way.name}, {chosen}: {code} {message[:200]}")
    return found


def is_small(edge):
    return not hasattr(edge.value, "__len__") or len(edge.value) < 20_000


def test_the_manual_names_each_limit_of_the_contract():
    limited = {key.partition(".")[2] for key in LIMITS}
    for method in METHODS.values():
        found = (edge.path[-1] for edge in edges(method.input_type) if edge.past)
        limited |= {
            field.name
            for field in found
            if field.containing_type.name == "GenerationOptions"
            or (field.type != field.TYPE_STRING and not is_repeated(field))
        }
    assert sorted(name for name in limited if f"`{name}`" not in MANUAL) == []


@pytest.mark.parametrize(
    ("message", "kind", "label"),
    [("LoadOptions", "INT32", "OPTIONAL"), ("Request", "STRING", "OPTIONAL"), ("Request", "BOOL", "REPEATED")],
)
def test_a_new_field_without_a_limit_is_noticed(message, kind, label):
    field = {"name": "novel", "number": 1, "type": f"TYPE_{kind}", "label": f"LABEL_{label}"}
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorProto(name="new.proto", message_type=[{"name": message, "field": [field]}]))
    with pytest.raises(NoLimit, match="novel"):
        list(edges(pool.FindMessageTypeByName(message)))


@pytest.mark.slow
def test_each_field_is_refused_past_its_limit(client, model):
    cases = [(way, edge) for way in ways(client, model) for edge in way.edges if edge.past and is_small(edge)]
    with bystander(client, model):
        assert not (found := faults(cases)), "\n".join(found)


@pytest.mark.slow
def test_fields_at_their_limits_and_in_pairs_harm_nobody(client, model):
    rng, every = random.Random(SEED), [way for way in ways(client, model) if way.edges]
    # These read their fields as another call does, so large values alone go through that one.
    twins = ("Generate", "GenerateStream", "ModelStreamInfer", "POST /v1/chat/completions")
    twins += ("POST /v1/responses", "POST /v1/messages", "Classify")
    alone = [(way, edge) for way in every for edge in way.edges if is_small(edge) or way.name not in twins]
    cases = [(way, edge) for way, edge in alone if not (edge.past and is_small(edge))]
    # Of the values that are merely odd, each seed tries a third.
    cases = [(way, edge) for way, edge in cases if edge.past is not None or rng.random() < 1 / 3]
    for way in rng.choices(every, [len(way.edges) for way in every], k=PAIRS):
        # Mostly values that are allowed alone, since it is their product that no field's limit covers.
        cases.append((way, *rng.choices(way.edges, [8 if edge.past is False else 1 for edge in way.edges], k=2)))
    with bystander(client, model):
        assert not (found := faults(cases)), "\n".join(found)
