"""Runs a command under mpiexec across a gang's pods, with no sshd and no exec rights.

Every pod runs a supervisor. The others call worker 0's, which starts mpiexec and hands them the
commands that mpiexec would have sent over ssh. Each rank prints to its own pod's log, and each
pod exits with its own ranks' code, as under any other launcher.

This package travels to the workers as one file and runs in the user's image. So it may use only
the standard library, of Python 3.9 or later.
"""

PORT = 29499
KEY_FILE = "key"
"""Beside the launcher."""
MPIEXEC = "PACELINE_MPIEXEC"
"""A variable: the path of an mpiexec or mpirun to try before the one on the PATH."""
