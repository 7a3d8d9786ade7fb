"""Files and folders that are written safely, and the formats of a build. It imports no torch."""
