"""One file a subcommand: parse, call, print. Nothing here imports torch until a command runs."""
