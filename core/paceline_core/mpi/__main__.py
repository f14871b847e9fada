"""One program in three roles: a pod's supervisor, a rank's wrapper, and mpiexec's remote shell."""

import asyncio
import sys

from paceline_core.mpi import follower, leader, rank, remote_shell
from paceline_core.mpi.pod import LaunchError, Pod


async def _supervise(processes: int, command: "list[str]") -> int:
    with Pod(processes, command) as pod:
        return await pod.supervise(follower.follow(pod) if pod.index else leader.lead(pod))


def main() -> None:
    role, *words = sys.argv[1:]
    try:
        if role == "supervise":
            code = asyncio.run(_supervise(int(words[0]), words[1:]))
        elif role == "rank":
            code = rank.run()
        else:
            code = asyncio.run(remote_shell.run([role, *words]))
    except (LaunchError, OSError) as error:
        sys.exit(f"paceline: {error}")
    sys.exit(code)


if __name__ == "__main__":
    main()
