"""Runs one MPI rank's command, and reports the page faults that the kernel counted for it."""

import os
import sys

_, ending, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
rank, faults = os.environ["OMPI_COMM_WORLD_RANK"], usage.ru_minflt + usage.ru_majflt
os.write(2, f"rank {rank} had {faults} page faults\n".encode())
sys.exit(os.waitstatus_to_exitcode(ending))
