"""Makes every Python of a torch test wait, before it exits, until gloo's threads are idle.

A thread of gloo frees a collective after it has reported the result, and may need the GIL for that. If Python begins to
exit while the thread waits for the GIL, the process aborts, under any launcher. `destroy_process_group()` does not end
the threads while a DDP model, a mesh or one of torch's own modules still refers to the group.
"""

import atexit
import os
import time


def _gloo_is_running():
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/stat", "rb") as stat:
                if b"(pt_gloo_runloop) R" in stat.read():
                    return True
        except OSError:  # the thread has ended
            pass
    return False


@atexit.register
def _wait_for_gloo():
    # Python gives up the GIL while it reads a file, so a thread that was waiting for the GIL shows as running.
    while _gloo_is_running():
        time.sleep(0.001)
