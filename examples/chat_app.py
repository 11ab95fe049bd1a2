"""A chat endpoint that streams, bills each customer, and stops paying when its reader leaves.

Run it beside a tokenpace.toml: uvicorn chat_app:app
"""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from google.genai.errors import APIError
from starlette.background import BackgroundTask

from tokenpace.gemini import BudgetExceeded, Client, Overloaded, ProviderError, scope

MODEL = "gemini-3.5-flash-lite"

app = FastAPI()
client = Client(lane="interactive", max_wait="5s")


@app.post("/chat")
async def chat(request: Request, prompt: Annotated[str, Body(embed=True)], x_customer: Annotated[str, Header()]):
    # Take the customer from your own login: anyone can send this header.
    with scope(customer=x_customer):
        # It returns with the first chunk, so a denial is raised while the status can still be chosen.
        stream = await unless_gone(request, client.aio.models.generate_content_stream(model=MODEL, contents=prompt))
    if stream is None:
        return Response(status_code=499)

    async def texts():
        async with aclosing(stream):
            async for chunk in stream:
                yield chunk.text or ""

    # The background task covers a reader who leaves before the first text is sent.
    return StreamingResponse(texts(), media_type="text/plain", background=BackgroundTask(stream.aclose))


async def unless_gone(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """FastAPI lets an endpoint run on after its client has left, so a call that waits would still be sent."""
    # The body has been read, so the next message is the disconnect.
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        gone.cancel()


@app.exception_handler(BudgetExceeded)
async def out_of_budget(request: Request, error: BudgetExceeded):
    return JSONResponse({"error": "Your allowance is used up."}, 402)


@app.exception_handler(Overloaded)
async def overloaded(request: Request, error: Overloaded):
    return JSONResponse({"error": "We are busy."}, 503, {"Retry-After": str(error.retry_after)})


@app.exception_handler(APIError)
@app.exception_handler(ProviderError)
async def no_answer(request: Request, error: Exception):
    return JSONResponse({"error": "The model gave no answer."}, 502)
