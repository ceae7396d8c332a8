"""What a line of the tokens file grants, and the room that a full queue keeps for each tenant."""

import contextlib
from types import SimpleNamespace

import pytest

from runtime_service.requests import quotas
from runtime_service.requests.places import Places
from runtime_service.requests.quotas import Quotas, allowed_priority
from service_core.errors import InvalidArgument, ResourceExhausted
from service_core.rpc.auth import Tokens

TOKEN = "a-token-for-these-tests"


def read(tmp_path, text):
    (tmp_path / "tokens").write_bytes(text.encode())
    return Tokens(tmp_path / "tokens").check(f"Bearer {TOKEN}", "generate")


def test_a_line_of_the_first_release_has_no_tenant_and_no_limit(tmp_path):
    who = read(tmp_path, f"manage {TOKEN}\ngenerate {TOKEN} # tenant=a\n")
    assert (who.role, who.tenant, who.max_requests, who.tokens_per_minute) == ("generate", "", None, None)
    assert who.may_use("owner/any") and allowed_priority(who, 1000) == 1000


def test_settings_follow_the_token(tmp_path):
    who = read(tmp_path, f"\ufeffadapt\t{TOKEN}  tenant=a models=llama-*,org/b max_priority=-2 max_requests=3 # x\r\n")
    assert (who.tenant, who.max_requests, allowed_priority(who, 0), allowed_priority(who, -5)) == ("a", 3, -2, -5)
    assert [who.may_use(name) for name in ("llama-8b", "org/b", "Llama-8b", "b")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("adapt {}", "needs tenant="),
        ("manage {} tenant=a", "only name="),
        ("generate {} tennant=a", "may have each of"),
        ("generate {} tenant=a tenant=b", "once"),
        ("generate {} models=a, b", "models="),
        ("generate {} tenant = a", "tenant="),
        ('generate {} models="a,b"', "no quotes"),
        ("generate {} tenant=a/b", "tenant= a name"),
        ("generate {} tenant=", "tenant= a name"),
        ("generate {} tokens_per_minute=10,000", "tokens_per_minute= a whole number"),
        ("generate {} max_requests=0", "from 1 up"),
        ("generate {0} tenant=a\ngenerate {0}", "repeats the token"),
        ("generate {0} {0}", "may have each of"),
    ],
)
def test_a_bad_setting_is_named_but_not_quoted(tmp_path, line, complaint):
    with pytest.raises(InvalidArgument, match=complaint) as caught:
        read(tmp_path, line.format(TOKEN))
    assert TOKEN not in caught.value.message


def test_an_allowance_refills_evenly_and_holds_one_minute(tmp_path, monkeypatch):
    now = 0.0
    monkeypatch.setattr(quotas, "time", SimpleNamespace(monotonic=lambda: now))
    who, accounts = read(tmp_path, f"generate {TOKEN} tokens_per_minute=600"), Quotas()
    for _ in range(2):
        accounts.spend(who, 659)
        for wait in (6, 3):
            with pytest.raises(ResourceExhausted) as caught:
                accounts.check_balance(who)
            assert caught.value.retry_seconds == wait
            now += 3
        accounts.check_balance(who)
        now += 3600


def test_a_queue_that_one_tenant_has_filled_takes_anothers_share():
    places = Places(max_requests=4)
    with contextlib.ExitStack() as held:
        for tenant, count in [("bees", 4), ("ants", 2)]:
            for _ in range(count):
                held.enter_context(places.take("m", 1, tenant))
            with pytest.raises(ResourceExhausted) as caught, places.take("m", 1, tenant):
                pass
            assert caught.value.retry_seconds == 1
