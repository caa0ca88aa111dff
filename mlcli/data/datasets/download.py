"""Downloading a dataset's files over HTTP, trying its mirrors in order."""

import io
import logging
import os
import re
import ssl
import sys
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from tqdm import tqdm

from mlcli.data.datasets import storage
from mlcli.data.datasets.catalog import DatasetFile, NamedDataset, format_file_names
from mlcli.data.datasets.local_import import extract_files
from mlcli.errors import InputError

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 30
RETRY_BACKOFF_SECONDS = 0.5  # the delays before the retries are 0, 2 and 4 times this
_RETRY_COUNT = 3
_MAX_RETRY_AFTER_SECONDS = 10
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
_CHUNK_BYTES = 1 << 16

# A token, or USER:PASSWORD up to the last "@". In a malformed URL the password may contain "/" and "@".
_CREDENTIALS_PATTERN = re.compile(r"^(\w+://)?+(?:[^/]*:.*|[^/]*)@", re.DOTALL)
# After one of these, the mirror's other files would fail too.
_MIRROR_ERRORS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.RetryError,
    urllib3.exceptions.TimeoutError,
)


class _Mirror(NamedTuple):
    """A base URL without credentials, so that no message can contain them, and the user name and password."""

    url: str
    credentials: tuple[str, str] | None = None


def fetch_dataset(dataset: NamedDataset, mirror: str | None = None) -> tuple[Path, list[DatasetFile]]:
    """Verify the dataset's checksums and download its missing or corrupt files.

    Args:
        dataset: The catalog entry.
        mirror: A URL that serves `NAME/FILE` and replaces the dataset's mirrors. Defaults to `$MLCLI_MIRROR`.

    Returns:
        The dataset's directory and the files that were downloaded.

    Raises:
        InputError: If no mirror provides an intact copy of some file.
    """
    directory = storage.find_dataset_directory(dataset)
    if directory and not storage.list_missing_or_corrupt_files(dataset, directory):
        return directory, []
    directory = storage.get_download_directory(dataset)
    required_files = storage.list_missing_or_corrupt_files(dataset, directory)
    download_files(dataset, required_files, mirror)
    return directory, required_files


def download_files(dataset: NamedDataset, required_files: list[DatasetFile], mirror: str | None = None) -> None:
    """Download `required_files`. Each is saved once it is verified, so an interrupted download loses only one."""
    mirrors = _select_mirrors(dataset, mirror)
    directory = storage.get_download_directory(dataset)
    directory.mkdir(parents=True, exist_ok=True)  # a read-only location should fail before the download
    pending_files = [dataset.archive] if dataset.archive else list(required_files)
    failures: dict[str, str] = {}  # base URL -> its last error
    for current_mirror in mirrors:
        base_url = _redact_credentials(current_mirror.url)
        logger.info("Downloading %s from %s to %s", dataset.name, base_url, directory)
        for remote_file in list(pending_files):
            progress_title = f"{remote_file.name} ({len(pending_files)} remaining)"
            try:
                content = _download_with_retries(current_mirror, remote_file, progress_title)
            except _MIRROR_ERRORS as error:
                failures[base_url] = _describe_error(error)
                break
            except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
                failures[base_url] = f"{remote_file.name}: {_describe_error(error)}"
                continue
            if dataset.archive:
                contents = extract_files(io.BytesIO(content), remote_file.name, required_files)
            else:
                contents = {remote_file: content}
            for file, file_content in contents.items():
                storage.save_file(file, file_content, directory)
            pending_files.remove(remote_file)
        if not pending_files:
            return
    raise InputError(_describe_failed_download(dataset, pending_files, failures))


def _select_mirrors(dataset: NamedDataset, mirror: str | None) -> list[_Mirror]:
    mirror = mirror or os.environ.get("MLCLI_MIRROR")
    if not mirror:
        return [_Mirror(url) for url in dataset.mirrors]
    redacted_url = _redact_credentials(mirror)
    if not mirror.lower().startswith(("http://", "https://")):
        hint = f"For files on disk, run `mlcli data add {dataset.name} PATH`."
        raise InputError(f"The mirror '{redacted_url}' must start with http:// or https://. {hint}")

    try:
        parts = urlsplit(f"{mirror.rstrip('/')}/{dataset.name}/")
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        requests.Request("GET", url).prepare()  # validates the host and the port
    except ValueError:  # its message may quote the password
        raise InputError(
            f"The mirror '{redacted_url}' is not a valid URL. Check the host and the port, and percent-encode "
            "characters such as /, ? and # in a password."
        ) from None
    if parts.query or parts.fragment:
        raise InputError(f"The mirror '{redacted_url}' must not contain ? or #. In a password, percent-encode them.")
    if parts.username is None:
        return [_Mirror(url)]
    # requests encodes credentials as Latin-1, so each character must stand for one byte.
    user_name, password = (unquote_to_bytes(text).decode("latin-1") for text in (parts.username, parts.password or ""))
    return [_Mirror(url, (user_name, password))]


def _redact_credentials(url: str) -> str:
    url = _CREDENTIALS_PATTERN.sub(r"\1***@", url)
    return re.sub(r"\?.*", "?***", url)  # a query may hold a token


def _create_session() -> requests.Session:
    """Return a session that retries transient HTTP statuses, but not timeouts or connection errors."""
    retry = urllib3.Retry(
        status=_RETRY_COUNT,
        connect=0,
        read=False,
        other=0,
        status_forcelist=_TRANSIENT_STATUSES,
        backoff_factor=RETRY_BACKOFF_SECONDS,
        retry_after_max=_MAX_RETRY_AFTER_SECONDS,
    )
    session = requests.Session()
    session.headers["Accept-Encoding"] = "gzip"
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _download_with_retries(mirror: _Mirror, file: DatasetFile, progress_title: str) -> bytes:
    """Restart a download whose connection breaks. The session retries only a complete response."""
    for _ in range(_RETRY_COUNT):
        try:
            return _download_file(mirror, file, progress_title)
        except urllib3.exceptions.ProtocolError:  # within the body
            continue
        except requests.ConnectionError as error:  # requests wraps one that precedes the body
            if not isinstance(error.__context__, urllib3.exceptions.ProtocolError):
                raise
    return _download_file(mirror, file, progress_title)


def _download_file(mirror: _Mirror, file: DatasetFile, progress_title: str) -> bytes:
    """Return the content of `file`. Raises ValueError if it is too large or fails verification."""
    buffer = io.BytesIO()
    timeouts = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    with (
        tqdm(desc=progress_title, unit="B", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar,
        _create_session() as session,
        session.get(mirror.url + file.name, auth=mirror.credentials, stream=True, timeout=timeouts) as response,
    ):
        response.raise_for_status()
        bar.total = int(response.headers.get("Content-Length", 0))
        for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=False):
            if buffer.tell() + len(chunk) > file.max_bytes:
                raise ValueError(f"the response exceeds {file.max_bytes:,} bytes")
            buffer.write(chunk)
            bar.update(len(chunk))

    # A server sends `Content-Encoding: gzip` if it has compressed the file, but also for a stored .gz file.
    content = buffer.getvalue()
    is_gzip_encoded = "gzip" in response.headers.get("Content-Encoding", "").lower()
    if is_gzip_encoded and not storage.identify_file(file.name, content, [file]):
        content = storage.decompress_gzip(content, file.max_bytes)
    if storage.identify_file(file.name, content, [file]):
        return content
    if content.lstrip().startswith(b"<"):
        raise ValueError("the response is a web page")
    raise ValueError("checksum mismatch")


def _describe_error(error: Exception) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP status {error.response.status_code}"
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return "the response is truncated"

    cause: BaseException = error
    while underlying_error := cause.__cause__ or cause.__context__:
        cause = underlying_error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"TLS certificate verification failed: {cause.verify_message.rstrip('.')}. "
            "To trust a private certificate authority, set REQUESTS_CA_BUNDLE to its certificate file."
        )
    if isinstance(cause, ssl.SSLError):
        return f"TLS error: {cause}"
    if isinstance(cause, TimeoutError):
        return "no response"
    prefix = "cannot use the proxy: " if isinstance(error, requests.exceptions.ProxyError) else ""
    return prefix + (getattr(cause, "strerror", None) or str(cause))


def _describe_failed_download(dataset: NamedDataset, pending_files: list[DatasetFile], failures: dict[str, str]) -> str:
    """List each mirror's error, and explain how to import the files without network access."""
    lines = [f"Could not download {dataset.name}."]
    lines += [f"    {base_url}  {failure}" for base_url, failure in failures.items()]
    lines.append(f"On any machine, download {format_file_names(pending_files)} from")
    lines += [f"    {base_url}" for base_url in dataset.mirrors]
    if dataset.offline_hint:
        lines.append(dataset.offline_hint)
    lines.append("Then pass the directory, file or archive to")
    lines.append(f"    mlcli data add {dataset.name} PATH")
    return "\n".join(lines)
