"""Shows the server's page under a cell.

The server runs in the notebook's own process, since a second one cannot open the accelerator.
"""

import contextlib
from collections.abc import Iterator

from gpt2_jax.api import Model
from gpt2_jax.errors import UserError
from gpt2_jax.notebook import machine
from gpt2_jax.serving import address

_HOST = "127.0.0.1"
# A browser checks every frame around the page: the cell's output, and the notebook itself.
_COLAB = ("https://*.googleusercontent.com", "https://colab.research.google.com")


@contextlib.contextmanager
def shown(model: Model) -> Iterator[None]:
    """Serves `model` on loopback until the block ends."""
    if machine.on_kaggle():
        raise UserError("Kaggle gives a browser no way to a server. Turn SHOW_PAGE off.")
    try:
        from gpt2_jax.serving import web
        from gpt2_jax.serving.served import Served
    except ImportError as error:
        raise UserError(f"The page needs {error.name}. Run: %pip install fastapi uvicorn") from None
    served, in_colab = Served(model, batch_size=4), machine.in_colab()
    # Colab's proxy calls the server by another name, which it accepts only if it has a key.
    key = address.new_key() if in_colab else None
    app = web.application(served, _HOST, key, lambda: None, _COLAB if in_colab else ())
    with address.listening(_HOST, 0) as listener, web.in_background(app, listener):
        if in_colab:
            print(f"Paste this key into the page: {key}")
            machine.show_port(listener.getsockname()[1])
        else:
            print(f"Open {address.url(listener)}")
        yield
