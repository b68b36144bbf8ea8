"""The `graft` command. Each subcommand has SUMMARY, add_arguments(parser) and run(args)."""
