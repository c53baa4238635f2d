import os
import sys

EXIT_INTERRUPTED = 130

os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # huggingface_hub reads this at import

try:
    from orchestrator.entrypoints.cli import main

    sys.exit(main())
except KeyboardInterrupt:
    print("\nInterrupted. The finished rows are kept, and the job can be resumed.", file=sys.stderr)
    # A KeyboardInterrupt that propagates through `exec`, as in many imports, sets a flag that makes CPython
    # terminate itself with SIGINT at exit. Another `exec` clears the flag.
    exec("")
    sys.exit(EXIT_INTERRUPTED)
