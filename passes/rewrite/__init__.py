"""The passes that change nodes."""
