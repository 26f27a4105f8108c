"""`compile`: its cache of split modules, its back ends and its record of retraces."""
