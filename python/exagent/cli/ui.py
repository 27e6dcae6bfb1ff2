"""The `ui` command, which serves the console on this machine."""

import asyncio
import secrets
import socket
import threading
import webbrowser
from contextlib import suppress

import click

from exagent.async_runtime import AsyncRuntime
from exagent.cli.common import by_option, command, setting, store
from exagent.cli.loading import runnables


@command
@click.argument("targets", metavar="[MODULE:OBJECT...]", nargs=-1)
@click.option("--port", type=click.IntRange(0, 65535), default=8750, help="0 takes a free one.")
@click.option("--open", "opens", is_flag=True, help="Also open it in a browser.")
@click.option("--read-only", is_flag=True, help="Allow no decisions.")
@by_option
def ui(targets: list[str], port: int, opens: bool, read_only: bool, by: str) -> None:
    """Serve the console and its API on this machine alone, behind a token that it prints.

    It shows every namespace, unless one is named. The API can submit runs of what is named here.
    """
    try:
        import uvicorn

        from exagent.web import User
        from exagent.web.local import local_console
    except ModuleNotFoundError:
        raise click.ClickException("The console needs exagent's extra `web`.") from None

    async def serve(rt: AsyncRuntime, user: User, listener: socket.socket) -> None:
        token = secrets.token_urlsafe(24)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
        app = local_console(rt, user, token)
        # A log of requests would have the token in it.
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
        click.echo(f"The console is at {address}")
        if opens:  # A browser in the terminal would keep this from returning.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        async with rt:
            await uvicorn.Server(config).serve([listener])

    agents = runnables(targets)
    with store() as opened, _listen(port) as listener, suppress(KeyboardInterrupt):
        namespaces = [setting("namespace")] if setting("namespace") else "*"
        user = User(by, namespaces=namespaces, can=() if read_only else "*")
        asyncio.run(serve(AsyncRuntime(opened, agents=agents), user, listener))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        message = f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        raise click.ClickException(message) from None


COMMANDS = [ui]
