import sys

from gradfuse.cli import main

sys.exit(main())
