"""What the flags that pytest and the command line share say about themselves."""

DEFAULT_TIMEOUT = 1200.0

HELP = {
    "--python": "the interpreter that has a framework (repeatable)",
    "--device": "cpu (the default), cuda or cuda:N",
    "--threads": "threads for each worker (default: OMP_NUM_THREADS, else half the cores, up to 4)",
    "--worker-timeout": "seconds without progress after which a worker counts as hung",
    "--golden-dir": "the folder of goldens and pins",
}
