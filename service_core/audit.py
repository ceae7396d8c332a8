"""One log line for each change: who did what."""

import logging

from service_core.rpc.caller import caller

log = logging.getLogger(__name__)


def audit(action: str, **subject: object) -> None:
    who = caller()
    log.info("Changed", extra={"action": action, "caller": who.name, "tenant": who.tenant, **subject})
