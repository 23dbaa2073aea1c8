"""Whether only this user and root can change a file or folder, as OpenSSH asks of its own under StrictModes."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from pathlib import Path


def is_protected(status: os.stat_result) -> bool:
    """Whether it is this user's or root's, and has no permission for anyone else to write it."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def exposed(folder: Path) -> Path | None:
    """The place through which another user could change or replace a folder, if there is one."""
    if not is_protected(folder.stat()):  # which also raises on a loop of links
        return folder.resolve()
    return _exposed_way(folder)


def _exposed_way(path: Path) -> Path | None:
    """Every folder and link that is passed on the way to `path` counts, and so do those that the links lead through."""
    for place in (path, *path.parents):
        status = place.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return place
        if stat.S_ISLNK(status.st_mode):
            if found := _exposed_way(place.parent / place.readlink()):
                return found
        # In a sticky folder, such as /tmp, others may add entries but cannot replace ours.
        elif not (is_protected(status) or status.st_mode & stat.S_ISVTX or _only_own_group_writes(place, status)):
            return place
    return None


def _only_own_group_writes(place: Path, status: os.stat_result) -> bool:
    """Where each user has a group of their own, the umask is 002, and all their folders are open to that group.

    Root's group is often shared. With an access control list, the group's bits stand for whoever is on the list.
    """
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    own = group.gr_gid == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}
    return own and not status.st_mode & stat.S_IWOTH and "system.posix_acl_access" not in os.listxattr(place)
