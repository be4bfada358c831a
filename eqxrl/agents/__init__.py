"""One file per agent. Each uses public names only, so it can be copied out and changed."""
