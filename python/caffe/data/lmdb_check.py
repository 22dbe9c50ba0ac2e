"""Walks an LMDB as a program of its own, because a damaged page kills the process that reads it."""

import sys

import lmdb

if __name__ == "__main__":
    environment = lmdb.open(sys.argv[1], readonly=True, lock=False)
    with environment.begin(buffers=True) as transaction:
        # Looking a key up reads the branch pages, and a value's last byte shows that it is mapped.
        found = sum(
            bytes(transaction.get(bytes(key))[-1:]) == value[-1:]
            for key, value in transaction.cursor()
        )
    sys.exit(found != environment.stat()["entries"])
