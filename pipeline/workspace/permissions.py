"""File modes: finding the accounts that may read a source file, and restricting derived files to those accounts."""

import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

GROUP_BITS = stat.S_IRWXG
OTHER_BITS = stat.S_IRWXO
# `READ_BIT` and `SEARCH_BIT` are `o+r` and `o+x`. Shifted left by 3, they are `g+r` and `g+x`.
READ_BIT = stat.S_IROTH
SEARCH_BIT = stat.S_IXOTH
# The directory name of a subnet in the prune step, such as `6x384` or `3+2x256-round1`.
SUBNET_NAME_PATTERN = r"[\d+]+x\d+(-round\d+)?"
# `model` or a subnet, and everything below it.
_MODEL_DIRECTORY_PATTERN = rf"(model|{SUBNET_NAME_PATTERN})(/.*)?"
# An ONNX graph, or its external weights.
_ONNX_FILE_PATTERN = r"model[\w-]*\.onnx(\.data)?"
# Matches the path of a model file, relative to its step directory.
MODEL_PATH_PATTERN = re.compile(f"{_MODEL_DIRECTORY_PATTERN}|{_ONNX_FILE_PATTERN}")
# These contain absolute paths, so other accounts may not read them even if the data is public.
FILES_WITH_PATHS = ("settings.json", "log.txt", "digests.json", "hub.json", "owner.json")
# Linux stores a POSIX ACL as a version header followed by (tag, permissions, ID) entries.
ACL_HEADER_BYTES = 4
ACL_ENTRY_FORMAT = "<HHI"
ACL_OWNING_GROUP_TAG = 0x04  # ACL_GROUP_OBJ in <linux/posix_acl.h>.


@dataclass(frozen=True)
class ReadAccess:
    """The accounts besides the owner that may read a file: all, those of one group, or none."""

    is_public: bool = False
    group_id: int | None = None

    def intersect(self, other: "ReadAccess") -> "ReadAccess":
        """Return the accounts that both `self` and `other` allow."""
        if self.is_public:
            return other
        if other.is_public or self == other:
            return self
        return OWNER_ONLY

    def get_denied_bits(self, group_id: int) -> int:
        """Return the mode bits that a file of the group `group_id` must not have."""
        if self.is_public:
            return 0
        if self.group_id == group_id:
            return OTHER_BITS
        return GROUP_BITS | OTHER_BITS


PUBLIC = ReadAccess(is_public=True)
OWNER_ONLY = ReadAccess()


def get_umask() -> int:
    """Return the process's umask."""
    # The umask can be read only by setting it. The temporary value is restrictive, in case a thread creates a file.
    umask = os.umask(GROUP_BITS | OTHER_BITS)
    os.umask(umask)
    return umask


@contextmanager
def extend_umask(denied_bits: int) -> Iterator[None]:
    """Create files without `denied_bits` inside the block."""
    previous_umask = os.umask(get_umask() | denied_bits)
    try:
        yield
    finally:
        os.umask(previous_umask)


def _read_acl(path: Path, acl_type: str) -> dict[int, int]:
    """Return the permissions in the `access` or `default` ACL of `path` by entry tag, if it has one."""
    try:
        entries = os.getxattr(path, f"system.posix_acl_{acl_type}")[ACL_HEADER_BYTES:]
    except OSError:
        return {}
    return {tag: permissions for tag, permissions, _ in struct.iter_unpack(ACL_ENTRY_FORMAT, entries)}


def get_path_readers(path: Path, permission: int = READ_BIT) -> ReadAccess:
    """Return the accounts with `permission`, `READ_BIT` or `SEARCH_BIT`, on `path`, ignoring its ancestors."""
    file_stat = path.stat()
    group_permission = permission << 3
    if not file_stat.st_mode & group_permission:
        return OWNER_ONLY
    if file_stat.st_mode & permission:
        return PUBLIC
    # With an ACL, the mode's group bits are only an upper limit on the owning group's permissions.
    acl_group_permissions = _read_acl(path, "access").get(ACL_OWNING_GROUP_TAG, permission)
    if not acl_group_permissions & permission:
        return OWNER_ONLY
    return ReadAccess(group_id=file_stat.st_gid)


def _list_source_files(source: Path, workdir: Path) -> list[Path]:
    """Return `source`, or the files below it. Symlinks are followed, but cycles and `workdir` are skipped."""
    if not source.is_dir():
        return [source]
    files: list[Path] = []
    for parent, directory_names, file_names in os.walk(source, followlinks=True):
        directory = Path(parent).resolve()
        is_cycle = any(ancestor.resolve() == directory for ancestor in Path(parent).parents)
        if is_cycle or directory == workdir:
            directory_names.clear()
            continue
        paths = [directory / name for name in file_names]
        files += [path for path in paths if path.exists()]
    return files


def get_source_readers(source: Path, workdir: Path) -> ReadAccess:
    """Return the accounts that can reach and read `source`, or every file below it if it is a directory.

    Directories that also contain `workdir` are ignored, since they restrict the source and the outputs equally.
    """
    readers = PUBLIC
    parents = set()
    for file in _list_source_files(source, workdir):
        readers = readers.intersect(get_path_readers(file))
        if file.is_symlink():
            parents.add(file.resolve().parent)
        else:
            parents.add(file.parent)

    ancestors: set[Path] = set()
    for parent in parents:
        resolved_parent = parent.resolve()
        ancestors.add(resolved_parent)
        ancestors.update(resolved_parent.parents)
    for directory in ancestors:
        if not workdir.is_relative_to(directory):
            readers = readers.intersect(get_path_readers(directory, SEARCH_BIT))
    return readers


def get_url_readers(cached_path: Path, workdir: Path) -> ReadAccess:
    """Return the readers of a cached download, at `workdir/mirrors/<version>/<scheme>/...`.

    A remote object's permissions are unknown, so only the accounts that can write to `workdir` may read it.
    """
    file_stat = workdir.stat()
    if not file_stat.st_mode & stat.S_IWGRP:
        return OWNER_ONLY
    readers = ReadAccess(group_id=file_stat.st_gid)
    url_parts = cached_path.relative_to(workdir).parts[2:]
    if url_parts[:1] == ("file",):  # A file:// URL is a local path, whose permissions apply too.
        with suppress(OSError):
            readers = readers.intersect(get_source_readers(Path("/", *url_parts[1:]), workdir))
    return readers


def restrict_mode(path: Path, readers: ReadAccess, mode: int | None = None) -> None:
    """Set `path` to `mode`, by default its current mode, without the bits that `readers` does not allow."""
    file_stat = path.lstat()
    if stat.S_ISLNK(file_stat.st_mode):
        return
    current_mode = stat.S_IMODE(file_stat.st_mode)
    group_id = file_stat.st_gid
    if mode is None:
        mode = current_mode
    if mode & GROUP_BITS and readers.group_id is not None and readers.group_id != group_id:
        with suppress(PermissionError):  # The owner is not in that group. The file then loses its group bits.
            os.chown(path, -1, readers.group_id)
            group_id = readers.group_id
    mode &= ~readers.get_denied_bits(group_id)
    if path.name in FILES_WITH_PATHS:
        mode &= ~OTHER_BITS
    if mode != current_mode:  # A redundant chmod would invalidate the file's cached digest.
        path.chmod(mode)


def _is_model_path(path: Path, directory: Path) -> bool:
    return MODEL_PATH_PATTERN.fullmatch(str(path.relative_to(directory))) is not None


def list_private_paths(directory: Path) -> list[Path]:
    """Return everything in the step `directory` except its model files.

    result.json is last, because its restricted mode marks the whole step as restricted.
    """
    paths = []
    for entry in directory.iterdir():
        if not _is_model_path(entry, directory):
            paths.append(entry)
            if entry.is_dir() and not entry.is_symlink():
                paths += entry.rglob("*")
    return sorted(paths, key=lambda path: path == directory / "result.json")


def restrict_modes(paths: Iterable[Path], readers: ReadAccess) -> list[Path]:
    """Apply `restrict_mode` to each of `paths`, and return those that this account cannot change."""
    unchanged_paths = []
    for path in paths:
        try:
            restrict_mode(path, readers)
        except FileNotFoundError:
            continue
        except OSError:
            unchanged_paths.append(path)
    return unchanged_paths


def reset_mode(path: Path, readers: ReadAccess) -> None:
    """Set `path` to the default mode under the current umask, without the bits that `readers` does not allow."""
    current_mode = path.lstat().st_mode
    default_mode = 0o666
    if stat.S_ISDIR(current_mode):
        default_mode = 0o777 | (current_mode & stat.S_ISGID)
    restrict_mode(path, readers, default_mode & ~get_umask())


def restrict_step_directory(directory: Path, readers: ReadAccess) -> int:
    """Create a step's `directory` if necessary, and restrict it to `readers`.

    The worker derives its umask from the directory's mode, so every file is private from its creation.

    Returns:
        The mode bits that the step's files must not have.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    parent_stat = directory.parent.stat()
    new_file_group_id = os.getegid()
    if parent_stat.st_mode & stat.S_ISGID:
        new_file_group_id = parent_stat.st_gid
    denied_bits = readers.get_denied_bits(new_file_group_id)
    directory_denied_bits = denied_bits
    is_group_restricted = denied_bits == OTHER_BITS
    # Keep `o+x` on a group-restricted directory, because other accounts need it to load the finished model. It cannot
    # be added at the end: only the owner may chmod, and another member of the group may finish the step.
    # This relies on the umask to protect the files, so it is unsafe under a default ACL, which overrides the umask.
    if is_group_restricted and not _read_acl(directory.parent, "default"):
        directory_denied_bits &= ~SEARCH_BIT
    with extend_umask(directory_denied_bits):
        directory.mkdir(exist_ok=True)
    mode = stat.S_IMODE(directory.stat().st_mode)
    if mode & directory_denied_bits:
        directory.chmod(mode & ~directory_denied_bits)
    return denied_bits


def finalize_step_permissions(directory: Path, readers: ReadAccess) -> None:
    """Reset a finished step's model files to the umask's default modes, and restrict its other files to `readers`."""
    for path in [*directory.rglob("*"), directory]:
        is_servable = path == directory or _is_model_path(path, directory)
        with suppress(PermissionError):  # Another account of the group wrote it, in an earlier attempt.
            reset_mode(path, PUBLIC if is_servable else readers)
