"""Visdom's real server on a free loopback port, which it prints.

`python -m visdom.server` would first download its page's scripts, which the tests do not need.
"""

import asyncio
import os
import sys


def stay_on_loopback(event, arguments):
    if event == "socket.connect" or (event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1"):
        print(f"the server tried {event}{arguments}", file=sys.stderr, flush=True)
        os._exit(1)


async def serve(folder):
    from tornado import httpserver, netutil
    from visdom.server.app import Application

    sockets = netutil.bind_sockets(0, "127.0.0.1")
    httpserver.HTTPServer(Application(env_path=folder)).add_sockets(sockets)
    print(sockets[0].getsockname()[1], flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    asyncio.run(serve(sys.argv[1]))
