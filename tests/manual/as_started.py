"""Runs a script as if Python had only just started, which is when it reads our .pth file."""

import atexit
import runpy
import site
import sys
import sysconfig

site.addpackage(sysconfig.get_path("platlib"), "ttrace-attach.pth", set())
del sys.argv[0]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
atexit._clear()  # The server runs none, and this is to run only the job's own.
runpy.run_path(sys.argv[0], run_name="__main__")
atexit._run_exitfuncs()
