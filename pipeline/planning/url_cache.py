"""Local copies of the input files that are fsspec URLs. Workers read the copies, and so need no credentials."""

import glob
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.workspace.permissions import GROUP_BITS, OTHER_BITS, extend_umask, get_url_readers, reset_mode
from pipeline.workspace.steps import acquire_file_lock, get_lock_path, print_message, translate_os_errors
from stages.core.errors import StillhouseError, create_disk_full_error, is_disk_full
from stages.core.io import JsonDict, compute_file_digest

URL_CACHE_DIRECTORY_NAME = "mirrors"
# The directory of one version of one URL, or the temporary file of an unfinished download.
URL_CACHE_ENTRY_PATTERN = re.compile(r"[0-9a-f]{16}|\.[0-9a-f]{32}\.partial")
# The metadata fields that change when an object does, in the various backends. The most reliable come first.
VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified", "Last-Modified", "modify")
HTTP_TIMEOUT_SECONDS = 120  # To connect, and between two reads. A whole download has no timeout.
MAX_ERROR_DETAIL_LENGTH = 300
# A scheme, optionally after the protocols of an fsspec chain such as `simplecache::s3://`.
_URL_PATTERN = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
# `user:password@` or `user@`. A password may contain a slash or an @, but a port is not a password.
# The user name is group 1 if there is a password, and group 2 otherwise.
_USERINFO_PATTERN = re.compile(r"(?<=://)(?:([^/:@]*):(?!\d+/)(?:[^?]*|[^@]*)|([^/]*))@")
_QUERY_PATTERN = re.compile(r"\?\w[\w-]*=.*")  # `?name=...`. Any other question mark is a glob wildcard.


class RemoteFile(NamedTuple):
    """A file on an fsspec file system, with its path on that file system and the result of `info`."""

    file_system: Any
    url: str
    remote_path: str
    metadata: JsonDict


def is_url(location: str) -> bool:
    """Return True if `location` starts with a URL scheme."""
    return _URL_PATTERN.match(location) is not None


def _is_http_url(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def redact_url(url: str) -> str:
    """Return `url` without its credentials, query and fragment, any of which may be a secret."""
    url = _USERINFO_PATTERN.sub("", url)
    if _is_http_url(url):
        return re.split("[?#]", url)[0]
    return _QUERY_PATTERN.sub("", url)


def has_url_secret(text: str) -> bool:
    """Return True if `text` contains a URL that `redact_url` would change."""
    return any(redact_url(url) != url for url in re.findall(r"\w+://\S+", text))


def get_url_cache_lock_path(workdir: Path) -> Path:
    """Return the lock that plans hold in shared mode, so that Clean does not delete the copies that they use."""
    return get_lock_path(workdir / "steps" / URL_CACHE_DIRECTORY_NAME, "use")


def _get_version(metadata: JsonDict) -> str | None:
    """Return a string that changes whenever the object does, or None if the backend provides none."""
    for field_name in VERSION_FIELDS:
        if metadata.get(field_name):
            return f"{metadata['size']} {metadata[field_name]}"
    return None


def _describe_error(error: Exception, url: str) -> str:
    """Return the cause of a failed request and how to fix it, without any secret in `url`."""
    if isinstance(error, StillhouseError):
        return str(error)
    cause: BaseException = error
    if isinstance(error, FileNotFoundError) and error.__cause__:
        cause = error.__cause__
    detail = type(cause).__name__
    # Backends quote parts of a URL, sometimes re-encoded, so their message is shown only if the URL has no secret.
    if redact_url(url) == url:
        message = " ".join(str(cause).split())
        detail += ": " + message[:MAX_ERROR_DETAIL_LENGTH].rstrip(".")

    if isinstance(error, ImportError):
        package = "stillhouse's `s3` extra" if url.startswith("s3") else "fsspec's package for this kind of URL"
        return f"a package is missing ({detail}). Install {package}."
    if isinstance(cause, TimeoutError) and _is_http_url(url):
        return f"the server sent no data for {HTTP_TIMEOUT_SECONDS} s. Check the network and the proxy settings."
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return f"credentials are missing or were rejected ({detail}). Set them in the environment of this command."
    if isinstance(error, FileNotFoundError) and not _is_http_url(url):  # Over HTTP, fsspec raises it for any error.
        return "there is no such file. Correct the URL."
    return f"the request failed ({detail}). Check the URL, the credentials and the network."


class UrlCache:
    """Downloads files into the workdir.

    Each version of an object has its own directory, so a copy never changes while a step reads it.
    """

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.directory = workdir / URL_CACHE_DIRECTORY_NAME
        self.lock_stack: ExitStack | None = None
        # The local copies by `(url, is_pattern)`. Each URL is fetched once, so that splits that are row ranges of one
        # file all come from the same version.
        self.fetched_paths: dict[tuple[str, bool], list[Path]] = {}

    def fetch_files(self, url: str, error_prefix: str, is_pattern: bool = False) -> list[Path]:
        """Return local copies of the files at `url`, sorted by name. Unchanged files are not downloaded again.

        Args:
            url: An fsspec URL.
            error_prefix: The start of any error message, such as the params key that holds `url`.
            is_pattern: Whether wildcards in `url` are expanded.
        """
        self._acquire_shared_lock()
        request = (url, is_pattern)
        if request not in self.fetched_paths:
            with self._translate_errors(url, error_prefix):
                remote_files = _list_remote_files(url, is_pattern)
                self.fetched_paths[request] = [self._ensure_local_copy(file) for file in remote_files]
        return self.fetched_paths[request]

    def _acquire_shared_lock(self) -> None:
        """Prevent Clean from deleting any copy for the lifetime of this object."""
        if self.lock_stack:
            return
        with translate_os_errors(self.workdir):
            self.directory.mkdir(parents=True, exist_ok=True)
            self.lock_stack = ExitStack()
            self.lock_stack.enter_context(acquire_file_lock(get_url_cache_lock_path(self.workdir), shared=True))

    @contextmanager
    def _translate_errors(self, url: str, error_prefix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_disk_full(error):
                raise create_disk_full_error(self.workdir) from None
            description = _describe_error(error, url)
            raise StillhouseError(f"{error_prefix}: cannot read {redact_url(url)}: {description}") from None

    def _get_local_path(self, url: str, version: str) -> Path:
        """Return a path that ends as `url` does: the extension selects the reader, and messages name the file."""
        # The hash includes the user name and the query, since the content may depend on them, but not the password.
        url_without_password = _USERINFO_PATTERN.sub(r"\1\2@", url)
        entry_name = hashlib.sha256(f"{url_without_password} {version}".encode()).hexdigest()[:16]
        url_parts = redact_url(url).replace("://", "/", 1).split("/")
        safe_parts = [part for part in url_parts if part != ".."]
        return self.directory.joinpath(entry_name, *safe_parts)

    def _ensure_local_copy(self, file: RemoteFile) -> Path:
        """Return the path of the cached copy of `file`. A file without a version is always downloaded again."""
        version = _get_version(file.metadata)
        path = self._get_local_path(file.url, version or "")
        expected_size = file.metadata.get("size")  # None if the backend does not report it.
        is_cached = version is not None and path.is_file() and expected_size in (None, path.stat().st_size)
        if not is_cached:
            path = self._download_file(file, version)
        entry_directory = self.directory / path.relative_to(self.directory).parts[0]
        with suppress(OSError):  # Clean measures a copy's age from its last use.
            os.utime(entry_directory)
        return path

    def _download_file(self, file: RemoteFile, version: str | None) -> Path:
        """Download `file` atomically and return its path. Without a `version`, its digest identifies the copy."""
        print_message(f"Fetching {redact_url(file.url)}")
        temporary_path = self.directory / f".{uuid.uuid4().hex}.partial"
        try:
            with extend_umask(GROUP_BITS | OTHER_BITS):
                file.file_system.get_file(file.remote_path, str(temporary_path))
            file.file_system.invalidate_cache()
            if _get_version(file.file_system.info(file.remote_path)) != version:
                raise StillhouseError(
                    f"{redact_url(file.url)} changed while it was fetched. Run again once it is written."
                )
            with temporary_path.open("rb") as temporary_file:
                os.fsync(temporary_file.fileno())
            path = self._get_local_path(file.url, version or compute_file_digest(temporary_path))
            path.parent.mkdir(parents=True, exist_ok=True)
            reset_mode(temporary_path, get_url_readers(path, self.workdir))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        return path


def _build_storage_options(url: str) -> JsonDict:
    """Replace aiohttp's defaults, which end every request after 300 s and ignore the proxy variables."""
    if not _is_http_url(url):
        return {}
    from aiohttp import ClientTimeout
    from fsspec.config import apply_config
    from fsspec.implementations.http import HTTPFileSystem

    timeout = ClientTimeout(total=None, sock_connect=HTTP_TIMEOUT_SECONDS, sock_read=HTTP_TIMEOUT_SECONDS)
    configured_options = apply_config(HTTPFileSystem, {}).get("client_kwargs", {})
    return {"client_kwargs": {"timeout": timeout, "trust_env": True} | configured_options}


def _is_chained_url(url: str) -> bool:
    """Return True if `url` chains fsspec protocols with `::`, as `zip://train.csv::s3://bucket/data.zip` does."""
    has_ipv6_host = "://[" in url
    bare_url = _USERINFO_PATTERN.sub("", url).partition("?")[0]
    return "::" in bare_url and not has_ipv6_host


def _list_remote_files(url: str, is_pattern: bool) -> list[RemoteFile]:
    from fsspec.core import url_to_fs

    if _is_chained_url(url):
        raise StillhouseError("chained URLs are not supported. Use the URL of the file itself.")
    file_system, remote_path = url_to_fs(url, **_build_storage_options(url))
    file_system.invalidate_cache()
    has_wildcards = is_pattern and glob.has_magic(remote_path) and not _is_http_url(url)
    if has_wildcards and not file_system.isfile(remote_path):
        return _expand_remote_glob(file_system, url, remote_path)
    metadata = file_system.info(remote_path)
    if metadata["type"] == "directory":
        raise StillhouseError("it is a directory. Name a file, or for a corpus use a pattern such as directory/*.txt.")
    return [RemoteFile(file_system, url, remote_path, metadata)]


def _has_hidden_component(relative_path: str) -> bool:
    return any(component.startswith(".") for component in relative_path.split("/"))


def _expand_remote_glob(file_system: Any, url: str, pattern: str) -> list[RemoteFile]:
    """Return the files that match `pattern`, the path of `url`. As in a local glob, wildcards skip hidden files."""
    # The directories before the first component with a wildcard: `bucket/logs/` for `bucket/logs/day-*/*.txt`.
    literal_prefix = re.split(r"[^/]*[*?\[]", pattern)[0]
    relative_pattern = pattern.removeprefix(literal_prefix)
    base_url = url.removesuffix(relative_pattern)
    includes_hidden_files = _has_hidden_component(relative_pattern)
    files = []
    for remote_path, metadata in sorted(file_system.glob(pattern, detail=True).items()):
        relative_path = remote_path.removeprefix(literal_prefix)
        if metadata["type"] != "file" or remote_path.endswith("/"):
            continue
        if _has_hidden_component(relative_path) and not includes_hidden_files:
            continue
        if not _get_version(metadata):  # Some backends omit it from listings.
            metadata = file_system.info(remote_path)
        files.append(RemoteFile(file_system, base_url + relative_path, remote_path, metadata))
    if not files:
        raise StillhouseError("no file matches. Correct the pattern, and check that the credentials allow listing.")
    return files
