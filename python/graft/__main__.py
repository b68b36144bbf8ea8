import sys

from graft.commands.main import main

sys.exit(main())
