"""A real dashboard server on a loopback port."""

import contextlib
import threading

from hookline.dashboard.server import create_app, listen, make_server


@contextlib.contextmanager
def dashboard(*locations, allowed_hosts=(), port=0):
    with listen("127.0.0.1", port) as listener:
        server = make_server(create_app(locations, allowed_hosts))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
