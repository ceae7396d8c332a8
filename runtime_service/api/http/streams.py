"""An answer as server-sent events."""

from aiohttp import web

from runtime_service.api.http import guard
from runtime_service.api.http.calls import Writer
from runtime_service.requests.session import Session
from service_core import lanes


async def stream_answer(request: web.Request, session: Session, answer: Writer) -> web.StreamResponse:
    """The headers wait for the first output, so that a refused request still gets its status."""
    response = web.StreamResponse(headers=guard.headers("text/event-stream") | {"Cache-Control": "no-cache"})
    try:
        async for batch in answer.transcript.follow(session):
            await response.prepare(request)
            await response.write(await lanes.run("", answer.cost(batch), answer.chunks, batch))
        await response.write(answer.last_chunks())
    except ConnectionError:
        pass  # The caller has gone.
    except Exception as error:
        if not response.prepared:
            raise
        await response.write(answer.failure(guard.explain(request, error)[0]))
    return response
