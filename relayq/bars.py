"""Progress bars."""

import threading

from tqdm import tqdm


class Bar(tqdm):
    """tqdm's own lock is for several processes. It starts a helper process, which warns if this one dies."""


Bar.set_lock(threading.RLock())
