"""The HTML report of a build, and the plots that it and `cimc sweep` draw."""
