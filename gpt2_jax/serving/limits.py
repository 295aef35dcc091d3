"""What the server takes at most, and how it says no. docs/serving.md states the same."""

from gpt2_jax.aliases import Json

BODY_BYTES = 2**20
BODY_SECONDS = 30  # for a body to arrive
SAMPLES = 64  # of one request: its prompts times n
NEW_TOKENS = 4096  # of one sample
REQUEST_TOKENS = 32768  # new ones, of all samples of a request
STOPS, STOP_CHARACTERS = 16, 256
MESSAGES = 1024
INPUTS = 256  # to embed or to predict
INPUT_CHARACTERS, CANDIDATES = 100_000, 64  # of one input to predict
QUEUE = 256  # samples that run or wait. A request that draws nothing counts as one
SHUTDOWN_SECONDS = 300  # for running requests to finish

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """An error for the client. `param` names the parameter at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> Json:
        """In OpenAI's shape."""
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status, {})
