import os
import sys

# `python -m` puts the working folder first, where a user's secrets.py would hide Python's.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from conformance._cli import main

main()
