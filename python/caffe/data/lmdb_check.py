"""Walks an LMDB as a program of its own, because a damaged page kills the process that reads it."""

import sys


def is_whole(path: str) -> bool:
    import lmdb

    environment = lmdb.open(path, readonly=True, lock=False)
    with environment.begin(buffers=True) as transaction:
        # Looking a key up reads the branch pages, and a value's last byte shows that it is mapped.
        found = sum(
            bytes(transaction.get(bytes(key), b"")[-1:]) == value[-1:]
            for key, value in transaction.cursor()
        )
    return bool(found == environment.stat()["entries"])


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]  # the parent's
    sys.exit(not is_whole(sys.argv[1]))
