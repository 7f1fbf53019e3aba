"""How work executes: tracing, platforms, threads, devices and memory."""
