"""Worker threads and processes, and the watchdog that names a stuck one."""
