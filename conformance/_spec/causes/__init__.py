"""Why a replayed tensor is wrong, and a script that shows it. Runs inside the worker."""
