import sys

from offload_core._cli import main

sys.exit(main())
