import sys

from tessalloc.cli import main

sys.exit(main())
