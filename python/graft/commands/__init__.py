"""Each module here is a command of `graft`, with SUMMARY, add_arguments(parser) and run(args)."""
