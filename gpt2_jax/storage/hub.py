"""Files from the Hugging Face Hub, through its cache."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import loading


class Unavailable(UserError):
    """The Hub has no such model, or cannot be reached."""


def is_id(name: str) -> bool:
    try:
        utils.validate_repo_id(name.partition("@")[0])
    except errors.HFValidationError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    # Its files never change, so the Hub is not asked about one that is in the cache.
    unchanging: bool = False

    @property
    def _id(self) -> str:
        return self.name.partition("@")[0]

    @property
    def _revision(self) -> str | None:
        return self.name.partition("@")[2] or None

    def tokenizer_folder(self) -> Path | None:
        """Downloads all that `tokenizer.load` reads. None if the model has no vocabulary."""
        for file in loading.SETTINGS_FILES:
            with contextlib.suppress(Unavailable):
                self.fetch(file)
        main = self.fetch(*(names[0] for names in loading.VOCABULARIES))
        for first, *others in loading.VOCABULARIES:
            if main and main.name == first and others:
                self.fetch(*others)
        return main.parent if main else None

    def cached(self, file: str) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(self._id, file, revision=self._revision)
        return Path(path) if isinstance(path, str) else None

    def fetch(self, *alternatives: str) -> Path | None:
        """The first of these files that the model has, or None if it has none of them."""
        unknown = False
        for file in alternatives:
            # A path, None if never asked for, or a marker if known to be absent.
            cached = huggingface_hub.try_to_load_from_cache(self._id, file, revision=self._revision)
            if (cached is None or not self.unchanging) and not self._problem:
                cached = self._download(file)
            elif cached is None:
                unknown = True
            if isinstance(cached, str):
                return Path(cached)
        if unknown:
            raise Unavailable(self._problem)
        return None

    @functools.cached_property
    def _problem(self) -> str | None:
        """Asks once, because a download retries for half a minute when there is no network."""
        try:
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(self._id, constants.CONFIG_NAME, revision=self._revision)
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HTTPError, OSError) as error:
            return self._explain(error)
        return None

    def _download(self, file: str) -> str | None:
        try:
            return str(huggingface_hub.hf_hub_download(self._id, file, revision=self._revision))
        except (errors.HTTPError, OSError, RuntimeError) as error:  # Xet raises RuntimeError
            # A mirror answers a plain 404, which the library wraps as a failure to connect.
            if 404 in (_status(error), _status(error.__cause__)):
                return None
            raise UserError(
                f"Downloading {file} of {self.name} failed: {_first_line(error)}. Check the "
                f"connection and the free space in {constants.HF_HUB_CACHE}, then try again."
            ) from error

    def _explain(self, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on the Hub, then run `hf auth login`."
        if _status(error) in (401, 403, 404):
            return (
                f"The Hub has no model {self.name} that you may read. Check the spelling; for a "
                "private model, run `hf auth login`."
            )
        return (
            f"{self.name} is not downloaded yet, and the Hub cannot be reached "
            f"({_first_line(error)}). Check the network, or name a folder that holds the model."
        )


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
