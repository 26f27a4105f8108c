from graph.program_cache import share_compiled_programs  # noqa: F401
