"""What is kept on disk. Every format carries a version, and nothing is ever unpickled."""
