"""`python detach.py PARENT PROGRAM ARGUMENT...` becomes the program, out of reach of the terminal's signals.

A terminal sends Ctrl-C and hang-up to a whole process group, but a node needs its daemon until it has handed its work
over. hivemind gives no say in how the daemon is spawned, only in its command line.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def become(command: list[str], parent: int) -> None:
    os.setsid()
    if sys.platform == "linux":  # elsewhere the daemon ends by itself once its parent's connection closes
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:  # else it died before we asked to die with it
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
        os.execv(command[0], command)


if __name__ == "__main__":
    become(sys.argv[2:], int(sys.argv[1]))
