"""Runs a script, less its two lines, as if Python had only just started: attached.py SCRIPT FLAG...

A warm server's Python read its .pth files before TTRACE_DIR was set, so this reads ours again.
"""

import atexit
import site
import sys
import sysconfig
from pathlib import Path

from rewriting import without_the_two_lines

site.addpackage(sysconfig.get_path("platlib"), "ttrace-attach.pth", set())
del sys.argv[0]
script = Path(sys.argv[0])
sys.path.insert(0, str(script.parent))
text = script.read_text()
text = text if "# as it is" in text else without_the_two_lines(text)
atexit._clear()  # The server runs none, and this is to run only the job's own.
exec(compile(text, script, "exec"), {"__name__": "__main__", "__file__": str(script)})
atexit._run_exitfuncs()
