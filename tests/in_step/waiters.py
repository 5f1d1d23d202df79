from mmreplay.store.lead import describe_limit
from mmreplay.store.system.folder import Folder


def is_waiting(path, verb, pid=None):
    """Whether a process, or any, waits to "write" or to "sample" under the store's limit."""
    pids = (describe_limit(Folder(str(path))) or {}).get(f"waiting_to_{verb}", [])
    return pid in pids if pid else bool(pids)
